/* Huber's loss, as in kernels/cpu/loss/reduction.py. */
#include <string.h>

#include "calls.h"

typedef struct {
  const hotloop_huber *huber;
  int backward;
  const void *a, *y, *weights, *loss, *da, *dy; /* going backward, loss is dloss */
} Arguments;

static hotloop_status body(Call *call, const void *arguments) {
  const Arguments *a = arguments;
  const hotloop_huber *h = a->huber;
  const Routines *r = routines_of(h->dtype);
  if (!r || h->reduction < HOTLOOP_NONE || h->reduction > HOTLOOP_MEAN || !(h->delta > 0)) return HOTLOOP_BAD_VALUE;
  if (h->count < 0 || h->count > LARGEST_SIZE) return h->count < 0 ? HOTLOOP_BAD_SHAPE : HOTLOOP_TOO_LARGE;
  int reduced = h->reduction != HOTLOOP_NONE, summed = reduced && !a->backward;
  int64_t bytes = h->count * h->dtype, items = ceil_div(bytes, STREAM_BYTES);
  double scale = h->reduction == HOTLOOP_MEAN && h->count ? 1.0 / h->count : 1;
  if (call->context && a->backward && reduced && a->loss)
    scale *= h->dtype == HOTLOOP_FLOAT32 ? *(const float *)a->loss : *(const double *)a->loss;
  runtime_launcher_Schedule schedule = {items, summed, .scratch_bytes = LOSS_SCRATCH_BYTES, 8 * items, bytes / VECTOR_BYTES * 4};
  const void *each = reduced ? NULL : a->loss;
  if (!a->backward || a->da || a->dy)
    LAUNCH(call, r->sweep, &schedule, WORD(r->huber[a->backward]), h->count, WORD(a->weights), 0, WORD(a->backward ? each : NULL),
           0, 0, WORD(a->a), WORD(a->y), bits_of(h->delta), bits_of(scale), bits_of(1), 0,
           WORD(a->backward ? a->da : each), WORD(a->dy),
           WORD(summed ? a->loss : NULL));
  return HOTLOOP_OK;
}

static hotloop_status checked(const hotloop_context *context, Arguments a) {
  if (!a.huber) return HOTLOOP_NULL;
  int64_t size = a.huber->dtype, count = a.huber->count;
  return RUN(context, body, &a, {a.a, count, size, READ}, {a.y, count, size, READ}, {a.weights, count, size, OPTIONAL},
             {a.loss, a.huber->reduction == HOTLOOP_NONE ? count : 1, size, a.backward ? OPTIONAL : WRITTEN},
             {a.da, count, size, WRITTEN | OPTIONAL}, {a.dy, count, size, WRITTEN | OPTIONAL});
}

hotloop_status hotloop_huber_workspace(const hotloop_huber *huber, int64_t threads, size_t *bytes) {
  return huber ? measure(body, &(Arguments){huber}, threads, bytes) : HOTLOOP_NULL;
}

hotloop_status hotloop_huber_forward(const hotloop_context *context, const hotloop_huber *huber, const void *predictions,
                                     const void *labels, const void *weights, void *loss) {
  return checked(context, (Arguments){huber, 0, predictions, labels, weights, loss});
}

hotloop_status hotloop_huber_backward(const hotloop_context *context, const hotloop_huber *huber, const void *dloss,
                                      const void *predictions, const void *labels, const void *weights,
                                      void *dpredictions, void *dlabels) {
  return checked(context, (Arguments){huber, 1, predictions, labels, weights, dloss, dpredictions, dlabels});
}
