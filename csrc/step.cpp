// The decoding step, as torch_step.py defines it. A task is one row of the rules.
//
// A row of logits fits in L2, so this makes several simple passes, and only those that the row's rule needs.
// It is compiled without fused multiply-adds, so that scores round, and so tie, exactly as torch's do.

#include "ranking.h"

namespace contrafuse::ISA {
namespace {

// `Column` of rules/table.py. Then come (row, a) for each contrast, and from `layers_at` the lens layers.
// clang-format off
enum Column {
  kMain, kPlausibleK, kLogBeta, kHysteresis, kContrasts, kMarginBelow, kConfidenceBelow, kLayers, kKeywordK,
  kKeywordTemperature, kMomentum, kUpdateFloor, kSpikeWeight, kSpikeThreshold, kTriggerCenter,
  kTriggerTemperature, kMinWeight, kColumns
};
// clang-format on
static_assert(kColumns == kRuleColumns);

// A whole number from the table, which may have been rewritten since it was bound.
Size whole(float value, Size begin, Size end, const char* name) {
  if (!(value >= begin && value < double(end)))
    fail("the rules give %s as %g; it must be from %td to %td", name, value, begin, end - 1);
  return Size(value);
}

Size at_most(float value, Size most) { return value < most ? Size(value) : most; }

// Calls body(pointer to a row), whatever its dtype.
template <class Body>
auto with_row(const Array& array, Size row, Size layer, const Body& body) {
  if (array.dtype == Dtype::bfloat16) return body(row_of<const bf16>(array, row, layer));
  if (array.dtype == Dtype::float16) return body(row_of<const f16>(array, row, layer));
  if (array.dtype == Dtype::int8) return body(row_of<const int8_t>(array, row, layer));
  return body(row_of<const float>(array, row, layer));
}

void widen(const Array& array, Size row, Size layer, float* to) {
  with_row(array, row, layer, [&](auto* from) { convert(from, array.columns, to); });
}

float element(const Array& array, Size column, Size row = 0, Size layer = 0) {
  return with_row(array, row, layer, [&](auto* from) { return load(from + column, 1)[0]; });
}

float dot(const float* a, const float* b, Size n) {
  Vec total = {};
  each_vec(a, n, 0, [&](Size i, Vec x) INLINED { total = fma(x, load(b + i, n - i), total); });
  return sum(total);
}

float sum_of_exponentials(const float* z, Size n, float peak) {
  double total = 0;
  for (Size begin = 0; begin < n; begin += 1024) {
    Vec part = {};
    each_vec(z + begin, min(1024, n - begin), -kInfinity,
             [&](Size, Vec x) INLINED { part += exp2((x - peak) * kLog2E); });
    total += sum(part);
  }
  return total;
}

// out[layer][keyword]. Only the keywords' rows of the head are read.
void read_lens(const Step& job, Size main, const float* layers, Size depth, const int32_t* keywords,
               Size count, float* out) {
  const Size hidden = job.states.columns;
  const auto layer = [&](Size j) { return whole(layers[j], 0, job.states.layers, "a lens layer"); };
  if (!job.head.data) {
    for (Size i = 0; i < depth * count; ++i)
      out[i] = element(job.states, keywords[i % count], main, layer(i / count));
    return;
  }
  for (Size i = 0; i < count; ++i)
    with_row(job.head, keywords[i], 0, [&](auto* row) { prefetch_row(row, hidden); });
  Scratch<float> states(depth * hidden), weights(hidden);
  if (job.norm.weight.data) widen(job.norm.weight, 0, 0, weights);
  for (Size j = 0; j < depth; ++j) {
    float* const state = states + j * hidden;
    widen(job.states, main, layer(j), state);
    if (job.norm.weight.data) normalize<float, float>(state, weights, job.norm.eps, hidden, state);
  }
  for (Size i = 0; i < count; ++i) {
    widen(job.head, keywords[i], 0, weights);
    const float bias = job.head_bias.data ? element(job.head_bias, keywords[i]) : 0;
    const float scale = job.head_scale.data ? element(job.head_scale, keywords[i]) : 1;
    for (Size j = 0; j < depth; ++j)
      out[j * count + i] = dot(states + j * hidden, weights, hidden) * scale + bias;
  }
}

void softmax(float* x, Size n, float temperature) {
  for (Size i = 0; i < n; ++i) x[i] /= temperature;
  const float peak = x[argmax(x, n)], total = sum_of_exponentials(x, n, peak);
  each_vec(x, n, 0, [&](Size i, Vec y) INLINED { store(x + i, exp2((y - peak) * kLog2E) / total, n - i); });
}

float hesitation(const Step& job, const float* rule, const float* z) {
  const Size vocabulary = job.main.columns,
             main = whole(rule[kMain], 0, job.states.rows, "a row of the lens");
  const Size depth = whole(rule[kLayers], 1, job.table.columns - job.layers_at + 1, "the number of layers");
  const Size k = rule[kKeywordK] >= 1 ? at_most(rule[kKeywordK], vocabulary) : 1;
  Scratch<int32_t> keywords(k);
  const Size n = top_ids(z, vocabulary, k, keywords);
  if (!n) return kNaN;
  Scratch<float> q(depth * n), momentum(n), update(n);
  read_lens(job, main, rule + job.layers_at, depth, keywords, n, q);
  for (Size j = 0; j < depth; ++j) softmax(q + j * n, n, rule[kKeywordTemperature]);

  const float mu = rule[kMomentum], floor = rule[kUpdateFloor];
  float total = 0;
  for (Size j = 1; j < depth; ++j) {
    for (Size i = 0; i < n; ++i) {
      update[i] = q[j * n + i] - q[(j - 1) * n + i];
      momentum[i] = j == 1 ? update[i] : mu * momentum[i] + (1 - mu) * update[i];
    }
    if (j == 1) continue;
    const float step = __builtin_sqrtf(dot(update, update, n)),
                trend = __builtin_sqrtf(dot(momentum, momentum, n));
    const float e = step > floor && trend > floor ? 1 - dot(update, momentum, n) / step / trend : 0;
    total += e + rule[kSpikeWeight] * (e > rule[kSpikeThreshold]);
  }
  return total / (depth - 2);
}

struct Trigger {
  float signal, weight;
  bool fired;
};

Trigger measure(const Step& job, const float* rule, const float* z, float peak) {
  const Size n = job.main.columns;
  const auto below = [](float value, float limit) {
    return Trigger{value, float(value < limit), value < limit};
  };
  if (rule[kLayers] > 0) {
    const float signal = hesitation(job, rule, z);
    const float weight =
        1 / (1 + __builtin_expf((rule[kTriggerCenter] - signal) / rule[kTriggerTemperature]));
    return {signal, weight, weight > rule[kMinWeight]};
  }
  if (rule[kConfidenceBelow] >= 0) return below(1 / sum_of_exponentials(z, n, peak), rule[kConfidenceBelow]);
  if (rule[kMarginBelow] >= 0) {
    int32_t ids[2];
    const float second = top_ids(z, n, 2, ids) < 2 ? -kInfinity : z[ids[z[ids[0]] == peak]];
    return below(peak - second, rule[kMarginBelow]);
  }
  return {0, 1, true};
}

// s = z where it is plausible, and −inf elsewhere. Returns whether several tokens are.
bool mask(const float* rule, const float* z, Size n, float peak, float* s) {
  Cut cut =
      rule[kPlausibleK] >= 1 ? cut_top(z, n, at_most(rule[kPlausibleK], n)) : Cut{-kInfinity, INT32_MAX};
  if (const float least = peak + rule[kLogBeta]; least > cut.least) cut = {least, INT32_MAX};
  each_vec(z, n, 0,
           [&](Size i, Vec x) INLINED { store(s + i, cut.keeps(i, x) ? x : splat(-kInfinity), n - i); });
  return count_from(s, n, -__FLT_MAX__) > 1;
}

void decide(const Step& job, Size row) {
  const Size n = job.main.columns;
  const float* const rule = row_of<float>(job.table, row);
  const Size main = whole(rule[kMain], 0, job.main.rows, "a main row");
  const Size contrasts =
      whole(rule[kContrasts], 0, (job.layers_at - kColumns) / 2 + 1, "the number of contrasts");
  const auto with_other = [&](Size b, const auto& body) {
    return with_row(job.others, whole(rule[kColumns + 2 * b], 0, job.others.rows, "a contrast row"), 0, body);
  };

  Scratch<float> widened(n), masked(n), own_scores(n);
  const float* z = widened;
  if (job.main.dtype == Dtype::float32)
    z = row_of<float>(job.main, main);
  else
    widen(job.main, main, 0, widened);
  const Size plain = argmax(z, n);
  bool valid = z[plain] < kInfinity;
  for (Size b = 0; b < contrasts; ++b)
    valid &= with_other(b, [&](auto* other) { return is_valid(other, n); });
  const Trigger trigger = valid ? measure(job, rule, z, z[plain]) : Trigger{};

  float* const scores = job.scores.data ? row_of<float>(job.scores, row) : nullptr;
  const bool contested = trigger.fired && mask(rule, z, n, z[plain], masked);
  const float* s = trigger.fired ? masked : z;
  Size token = plain;
  if (contested && contrasts) {
    float* const sum = scores ? scores : own_scores;
    for (Size b = 0; b < contrasts; ++b, s = sum)
      with_other(b, [&](auto* other) {
        const float a = trigger.weight * rule[kColumns + 2 * b + 1];
        each_vec<float>(masked, n, 0, [&](Size i, Vec x) INLINED {
          const Vec moved = load(s + i, n - i) + a * (x - load(other + i, n - i));
          store(sum + i, x > -kInfinity ? moved : x, n - i);
        });
      });
    const Size winner = argmax(s, n);
    const float lead = s[winner] == s[plain] ? 0 : s[winner] - s[plain];  // both may be +inf
    if (!(lead <= rule[kHysteresis])) token = winner;
  } else if (scores) {
    convert(s, n, scores);
  }

  const float record[kRecordColumns] = {float(token),   float(plain),         trigger.signal,
                                        trigger.weight, float(trigger.fired), float(contested),
                                        float(!valid)};
  memcpy(row_of<float>(job.record, row), record, sizeof record);
}

}  // namespace

void step(const Step& job, int threads) {
  parallel_for(threads, job.table.rows, [&](Size row) { decide(job, row); });
}

}  // namespace contrafuse::ISA
