/* Adam and the proximal update, as in kernels/cpu/update.py and kernels/cpu/sparse.py. */
#include <math.h>

#include "calls.h"

typedef struct {
  const void *options, *grad;
  void *arrays[3]; /* the parameter and its states */
  const int64_t *indices;
} Arguments;

static void dense(Call *call, const Routines *r, Code rule, int64_t count, const Arguments *a, const void *factors) {
  int64_t row[4 + 2 * MOST_ARRAYS] = {WORD(a->grad), count, WORD(rule), WORD(factors)}, size = count * r->itemsize;
  for (size_t i = 0; i < COUNT(a->arrays); i++) row[4 + 2 * i] = WORD(a->arrays[i]), row[5 + 2 * i] = 1;
  runtime_launcher_Schedule schedule = {1, ceil_div(size, STREAM_BYTES), .shared_bytes = 16, size / VECTOR_BYTES * 24};
  LAUNCH(call, r->update, &schedule, WORD(row), 1);
}

static int within(double value, double below) { return value >= 0 && value < below; }

static hotloop_status adam_body(Call *call, const void *arguments) {
  const Arguments *a = arguments;
  const hotloop_adam *o = a->options;
  const Routines *r = routines_of(o->dtype);
  if (!r || o->step < 1 || !within(o->lr, INFINITY) || !within(o->beta1, 1) || !within(o->beta2, 1) ||
      !within(o->eps, INFINITY) || !within(o->weight_decay, INFINITY))
    return HOTLOOP_BAD_VALUE;
  if (o->count < 0 || o->count > LARGEST_SIZE) return o->count < 0 ? HOTLOOP_BAD_SHAPE : HOTLOOP_TOO_LARGE;
  adam_Factors f = {
      .direction = 1,
      .decay = o->decoupled_weight_decay ? 0 : o->weight_decay,
      .keep = o->decoupled_weight_decay ? 1 - o->lr * o->weight_decay : 1,
      .beta1 = o->beta1, .rest1 = 1 - o->beta1, .beta2 = o->beta2, .rest2 = 1 - o->beta2, .eps = o->eps,
      .rate = o->lr / (1 - pow(o->beta1, o->step)),
      .boost = pow(1 - pow(o->beta2, o->step), -0.5),
  };
  dense(call, r, r->adam, o->count, a, &f);
  return HOTLOOP_OK;
}

hotloop_status hotloop_adam_workspace(const hotloop_adam *adam, int64_t threads, size_t *bytes) {
  return adam ? measure(adam_body, &(Arguments){adam}, threads, bytes) : HOTLOOP_NULL;
}

hotloop_status hotloop_adam_step(const hotloop_context *context, const hotloop_adam *adam, const void *grad, void *param,
                                 void *exp_avg, void *exp_avg_sq) {
  if (!adam) return HOTLOOP_NULL;
  Arguments a = {adam, grad, {param, exp_avg, exp_avg_sq}};
  int64_t count = adam->count, size = adam->dtype;
  return RUN(context, adam_body, &a, {grad, count, size, READ}, {param, count, size, WRITTEN},
             {exp_avg, count, size, WRITTEN}, {exp_avg_sq, count, size, WRITTEN});
}

static hotloop_status sparse(Call *call, const Routines *r, const Arguments *a, const proximal_Factors *factors) {
  const hotloop_proximal *o = a->options;
  for (int64_t k = 0; call->context && k < o->count; k++)
    if (a->indices[k] < 0 || a->indices[k] >= o->rows) return HOTLOOP_BAD_INDEX;
  int64_t row = o->width * o->dtype, merge = o->sum_duplicates != 0, table[] = {WORD(a->arrays[0]), o->width};
  int64_t work = o->count * (MISS_WORK + ceil_div(row, VECTOR_BYTES) * 8);
  int64_t buckets = clip(work / ITEM_WORK, 1, call->threads > 1 ? 2 * call->threads : 1);
  int64_t chunks = clip(o->count / 2048, 1, clip(buckets, 1, ITEMS));
  runtime_launcher_Schedule schedule = {chunks, buckets, .shared_bytes = SCATTER_BYTES(o->count, chunks, buckets, merge * row), work};
  LAUNCH(call, r->scatter, &schedule, WORD(r->proximal[1]), o->count, o->width, chunks, buckets, merge, WORD(table),
         WORD(factors), WORD(a->indices), WORD(a->grad), o->width);
  return HOTLOOP_OK;
}

static hotloop_status proximal_body(Call *call, const void *arguments) {
  const Arguments *a = arguments;
  const hotloop_proximal *o = a->options;
  const Routines *r = routines_of(o->dtype);
  if (!r) return HOTLOOP_BAD_VALUE;
  if (o->rows < 0 || o->width < 1 || o->count < 0) return HOTLOOP_BAD_SHAPE;
  if (((double)o->rows + o->count + 1) * o->width > LARGEST_SIZE) return HOTLOOP_TOO_LARGE;
  proximal_Factors f = {.lr = o->alpha, .l1 = o->l1, .l2 = o->l2};
  if (!o->count && (a->indices || !a->grad || !o->rows)) return HOTLOOP_OK;
  if (a->indices) return sparse(call, r, a, &f);
  if (o->count != o->rows) return HOTLOOP_BAD_SHAPE;
  dense(call, r, r->proximal[0], o->rows * o->width, a, &f);
  return HOTLOOP_OK;
}

static hotloop_status both_forms(Call *call, const void *options) {
  const hotloop_proximal *o = options;
  TRY(proximal_body(call, &(Arguments){o, .indices = options}));
  return o->count == o->rows ? proximal_body(call, &(Arguments){o}) : HOTLOOP_OK;
}

hotloop_status hotloop_proximal_workspace(const hotloop_proximal *proximal, int64_t threads, size_t *bytes) {
  return proximal ? measure(both_forms, proximal, threads, bytes) : HOTLOOP_NULL;
}

hotloop_status hotloop_proximal_step(const hotloop_context *context, const hotloop_proximal *proximal, const void *grad,
                                     const int64_t *indices, void *var) {
  if (!proximal) return HOTLOOP_NULL;
  Arguments a = {proximal, grad, {var}, indices};
  double width = proximal->width;
  return RUN(context, proximal_body, &a, {grad, proximal->count * width, proximal->dtype, READ},
             {indices, proximal->count, sizeof *indices, OPTIONAL}, {var, proximal->rows * width, proximal->dtype, WRITTEN});
}
