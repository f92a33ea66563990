# Save this as ssd/data/labels/formats/pipes.py
from ssd.data.labels.formats.base import Entry, LabelFormat, Labels
from ssd.data.labels.formats.lists import assign_splits
from ssd.data.labels.formats.parsing import number
from ssd.files import read_text


def candidates(index):
    return index.files[".pipes"]


def read(request):
    """Beside a.jpg lies a.pipes, with lines such as `cat|10|20|110|90`."""
    index, labels = request.index, Labels("pipes")
    for source in candidates(index):
        entry = labels.add_entry(Entry(source, source, index.find(source.removesuffix(".pipes"), source)))
        for line in read_text(index.root / source).splitlines():
            name, *corners = line.split("|")
            labels.add_box(entry, labels.add_class(name), tuple(map(number, corners)))
    assign_splits(labels, request)
    return labels


FORMAT = LabelFormat("Pipes (.pipes)", candidates, read)
