/* BatchNorm in training mode and SiLU as one operation, for norm_silu.py.
 *
 * A tensor is channels last, and is walked as `rows` of `lanes`. A row holds whole pixels, and several of a narrow
 * layer's, so that the vectors are full. Sums are taken in fixed parts, so no result depends on the number of threads.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

#define PARTS 32
typedef int64_t Index;
typedef union { float number; uint32_t bits; } Float;

#ifdef BF16
typedef uint16_t Value;
static inline float widen(Value value) { return (Float){.bits = (uint32_t)value << 16}.number; }
static inline Value narrow(float number) { return ((Float){number}.bits + 0x8000) >> 16; }
#else
typedef float Value;
static inline float widen(Value value) { return value; }
static inline Value narrow(float number) { return number; }
#endif

/* expf is not vectorised. Here e^-z = 2^n e^r for a whole n and |r| < 0.35, where six terms of the series suffice. */
static inline float sigmoid(float z) {
    const float rounder = 0x1.8p23f; /* adding it leaves a number's nearest integer in the low bits */
    float power = -copysignf(fabsf(z) < 60 ? fabsf(z) : 60, z);
    Float n = {power * (float)M_LOG2E + rounder};
    float r = power - (n.number - rounder) * (float)M_LN2;
    Float series = {1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f)))))};
    return 1 / (1 + (Float){.bits = series.bits + (n.bits << 23)}.number);
}

static double channel_sum(const float *sums, Index lanes, Index channels, Index channel) {
    double sum = 0;
    for (Index place = channel; place < PARTS * lanes; place += channels) sum += sums[place];
    return sum;
}

/* y = silu(batch_norm(x)). For the backward pass it also gives each channel's mean and 1 / deviation. */
void forward(int threads, Index rows, Index lanes, Index channels, const Value *x, Value *y, const float *gain,
             const float *bias, float *mean, float *inverse_deviation, float *running_mean, float *running_variance,
             double eps, double momentum) {
    const double pixels = rows * lanes / channels;
    float sums[PARTS][lanes], squares[PARTS][lanes], origin[lanes], slope[lanes], shift[lanes];
    /* Measured from the first pixel, the squares keep their precision in a channel that is far from zero. */
    for (Index lane = 0; lane < lanes; lane++) origin[lane] = widen(x[lane % channels]);
#pragma omp parallel for num_threads(threads)
    for (int part = 0; part < PARTS; part++) {
        float *sum = memset(sums[part], 0, sizeof origin), *square = memset(squares[part], 0, sizeof origin);
        for (Index row = rows * part / PARTS; row < rows * (part + 1) / PARTS; row++)
#pragma omp simd
            for (Index lane = 0; lane < lanes; lane++) {
                float offset = widen(x[row * lanes + lane]) - origin[lane];
                sum[lane] += offset;
                square[lane] += offset * offset;
            }
    }
    for (Index c = 0; c < channels; c++) {
        double offset = channel_sum(*sums, lanes, channels, c) / pixels;
        double variance = fabs(channel_sum(*squares, lanes, channels, c) / pixels - offset * offset);
        mean[c] = origin[c] + offset;
        inverse_deviation[c] = 1 / sqrt(variance + eps);
        running_mean[c] += momentum * (mean[c] - running_mean[c]);
        running_variance[c] += momentum * (variance * pixels / (pixels - 1) - running_variance[c]);
        for (Index lane = c; lane < lanes; lane += channels) {
            slope[lane] = gain[c] * inverse_deviation[c];
            shift[lane] = bias[c] - mean[c] * slope[lane];
        }
    }
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++)
#pragma omp simd
        for (Index lane = 0; lane < lanes; lane++) {
            float z = widen(x[row * lanes + lane]) * slope[lane] + shift[lane];
            y[row * lanes + lane] = narrow(z * sigmoid(z));
        }
}

/* A name with a leading d is a gradient. z is BatchNorm's output, which is cheaper to compute again than to keep. */
void backward(int threads, Index rows, Index lanes, Index channels, const Value *x, const Value *dy, Value *dx,
              const float *gain, const float *bias, const float *mean, const float *inverse_deviation, float *dgain,
              float *dbias) {
    const double pixels = rows * lanes / channels;
    float sums[PARTS][lanes], products[PARTS][lanes], centre[lanes], slope[lanes], shift[lanes], tilt[lanes];
    for (Index c = 0; c < channels; c++)
        for (Index lane = c; lane < lanes; lane += channels) {
            centre[lane] = mean[c];
            slope[lane] = gain[c] * inverse_deviation[c];
            shift[lane] = bias[c];
        }
#pragma omp parallel for num_threads(threads)
    for (int part = 0; part < PARTS; part++) {
        float *sum = memset(sums[part], 0, sizeof centre), *product = memset(products[part], 0, sizeof centre);
        for (Index row = rows * part / PARTS; row < rows * (part + 1) / PARTS; row++)
#pragma omp simd
            for (Index lane = 0; lane < lanes; lane++) {
                Index at = row * lanes + lane;
                float centred = widen(x[at]) - centre[lane], z = centred * slope[lane] + shift[lane], gate = sigmoid(z);
                float dz = widen(dy[at]) * gate * (1 + z * (1 - gate));
                sum[lane] += dz;
                product[lane] += dz * centred;
                dx[at] = narrow(dz); /* until the second pass */
            }
    }
    for (Index c = 0; c < channels; c++) {
        dbias[c] = channel_sum(*sums, lanes, channels, c);
        dgain[c] = channel_sum(*products, lanes, channels, c) * inverse_deviation[c];
        for (Index lane = c; lane < lanes; lane += channels) {
            tilt[lane] = -slope[lane] * dgain[c] * inverse_deviation[c] / pixels;
            shift[lane] = -slope[lane] * dbias[c] / pixels - mean[c] * tilt[lane];
        }
    }
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++)
#pragma omp simd
        for (Index lane = 0; lane < lanes; lane++) {
            Index at = row * lanes + lane;
            dx[at] = narrow(widen(dx[at]) * slope[lane] + widen(x[at]) * tilt[lane] + shift[lane]);
        }
}
