/* Both passes of the time loop, as in kernels/cpu/recurrent/passes.py. */
#include <string.h>

#include "calls.h"

typedef struct {
  const hotloop_recurrent *layer;
  const void *x, *w_ih, *w_hh, *bias, *mask, *saved;
  const void *h0, *c0, *y, *h, *c; /* going backward, these are the gradients, and the first two are written */
  const void *dx, *dw_ih, *dw_hh, *dbias;
} Arguments;

static const uint8_t present = 1;

static recurrent_plan_Strides sequences(const hotloop_recurrent *l, int64_t width) {
  return (recurrent_plan_Strides){l->steps * width, l->reverse ? -width : width, 1};
}

/* Where the first step of such an array is. */
static int64_t first_step(const hotloop_recurrent *l, const void *array, int64_t step_bytes) {
  return WORD(array) + (array && l->reverse && l->steps ? (l->steps - 1) * step_bytes : 0);
}

static hotloop_status planned(const Arguments *a, int64_t threads, recurrent_plan_Forward *plan) {
  const hotloop_recurrent *l = a->layer;
  if (!l) return HOTLOOP_NULL;
  if (!routines_of(l->dtype) || l->cell < 0 || l->cell >= (int64_t)COUNT(CELLS)) return HOTLOOP_BAD_VALUE;
  if (l->batch < 0 || l->steps < 0 || l->features < 1 || l->hidden < 1) return HOTLOOP_BAD_SHAPE;
  if ((l->steps + 1.0) * ((double)l->features + l->hidden) > 0x1p52) return HOTLOOP_TOO_LARGE;
  recurrent_plan_Problem q = CELLS[l->cell];
  q.itemsize = q.ih_itemsize = q.hh_itemsize = l->dtype, q.threads = threads;
  q.batch = l->batch, q.steps = l->steps, q.features = l->features, q.hidden = l->hidden;
  q.x = sequences(l, l->features), q.mask = sequences(l, a->mask != NULL);
  q.w_ih = (recurrent_plan_Strides){l->features, 0, 1}, q.w_hh = (recurrent_plan_Strides){l->hidden, 0, 1};
  *plan = (recurrent_plan_Forward){q, a->saved != NULL, sequences(l, l->hidden)};
  return PLAN_FORWARD(plan) ? HOTLOOP_TOO_LARGE : HOTLOOP_OK;
}

static int64_t given_or_temporary(Call *call, const void *given, size_t bytes, int zeros) {
  if (given) return WORD(given);
  void *memory = temporary(call, bytes);
  if (call->context && zeros) memset(memory, 0, bytes);
  return WORD(memory);
}

static hotloop_status pass(Call *call, const Arguments *a, int backward) {
  recurrent_plan_Forward forward;
  TRY(planned(a, call->threads, &forward));
  const hotloop_recurrent *l = a->layer;
  const Routines *r = routines_of(l->dtype);
  recurrent_plan_Problem q = forward.problem;
  size_t row = l->hidden * l->dtype, state = l->batch * row;
  int64_t x = first_step(l, a->x, l->features * l->dtype), y = first_step(l, a->y, row);
  int64_t mask = a->mask ? first_step(l, a->mask, 1) : WORD(&present), bias = given_or_temporary(call, a->bias, q.params * row, 1);
  int one = l->batch == 1;
  recurrent_parts_Code code = {WORD(one && l->steps == 1 && !backward ? r->row_microkernel : r->tile_microkernel),
                               WORD(one ? r->row_microkernel : r->tile_microkernel), 0,
                               WORD(r->unpacked_gemm[backward]), WORD(r->cells[l->cell][backward])};
  int64_t h = given_or_temporary(call, backward ? a->h0 : a->h, state, 0);
  int64_t c = given_or_temporary(call, backward ? a->c0 : a->c, state * q.states, 0);
  if (!backward) {
    LAUNCH(call, r->time_loop[0], &forward.schedule, WORD(&forward), WORD(&code), x, mask, WORD(a->w_ih), WORD(a->w_hh), 0, 0,
           0, 0, 0, 0, 0, bias, 0, WORD(a->h0), WORD(a->c0), y, h, c, WORD(a->saved));
    return HOTLOOP_OK;
  }
  recurrent_plan_Backward plan = {q, a->dx != NULL, a->dw_ih != NULL, a->dw_hh != NULL, 0, forward.y, q.x, q.w_ih, q.w_hh};
  if (PLAN_BACKWARD(&plan)) return HOTLOOP_TOO_LARGE;
  int64_t dx = first_step(l, a->dx, l->features * l->dtype), dbias = given_or_temporary(call, a->dbias, q.params * row, 0);
  LAUNCH(call, r->time_loop[1], &plan.schedule, WORD(&plan), WORD(&code), x, mask, WORD(a->w_ih), WORD(a->w_hh), 0, bias,
         WORD(a->saved), y, WORD(a->h), WORD(a->c), dx, WORD(a->dw_ih), WORD(a->dw_hh), 0, dbias, h, c);
  return HOTLOOP_OK;
}

static hotloop_status forward(Call *call, const void *arguments) { return pass(call, arguments, 0); }
static hotloop_status backward(Call *call, const void *arguments) { return pass(call, arguments, 1); }

static hotloop_status checked(const hotloop_context *context, Arguments a, int back) {
  recurrent_plan_Forward plan;
  TRY(planned(&a, 1, &plan));
  recurrent_plan_Problem q = plan.problem;
  if (!q.states && (a.c0 || a.c)) return HOTLOOP_BAD_VALUE;
  double steps = (double)q.batch * q.steps, state = (double)q.batch * q.hidden, gates = (double)q.gates * q.hidden;
  int64_t size = q.itemsize, result = WRITTEN | OPTIONAL, first = back ? result : OPTIONAL, last = back ? OPTIONAL : result;
  return RUN(context, back ? backward : forward, &a, {a.x, steps * q.features, size, READ},
             {a.w_ih, gates * q.features, size, READ}, {a.w_hh, gates * q.hidden, size, READ},
             {a.bias, q.params * q.hidden, size, OPTIONAL}, {a.mask, steps, 1, OPTIONAL},
             {a.saved, plan.loop.saved_size, size, back ? READ : result}, {a.h0, state, size, first},
             {a.c0, state, size, first}, {a.y, steps * q.hidden, size, back ? OPTIONAL : WRITTEN}, {a.h, state, size, last},
             {a.c, state, size, last}, {a.dx, steps * q.features, size, result}, {a.dw_ih, gates * q.features, size, result},
             {a.dw_hh, gates * q.hidden, size, result}, {a.dbias, q.params * q.hidden, size, result});
}

static hotloop_status all_passes(Call *call, const void *layer) {
  TRY(forward(call, &(Arguments){layer}));
  call->taken = 0;
  return backward(call, &(Arguments){layer, .saved = layer, .dx = layer, .dw_ih = layer, .dw_hh = layer});
}

hotloop_status hotloop_recurrent_workspace(const hotloop_recurrent *layer, int64_t threads, size_t *bytes) {
  return measure(all_passes, layer, threads, bytes);
}

hotloop_status hotloop_recurrent_saved(const hotloop_recurrent *layer, size_t *bytes) {
  recurrent_plan_Forward plan;
  TRY(bytes ? planned(&(Arguments){layer}, 1, &plan) : HOTLOOP_NULL);
  *bytes = plan.loop.saved_size * layer->dtype;
  return HOTLOOP_OK;
}

hotloop_status hotloop_recurrent_forward(const hotloop_context *context, const hotloop_recurrent *layer, const void *x,
                                         const void *w_ih, const void *w_hh, const void *bias, const uint8_t *mask,
                                         const void *h0, const void *c0, void *y, void *h, void *c, void *saved) {
  return checked(context, (Arguments){layer, x, w_ih, w_hh, bias, mask, saved, h0, c0, y, h, c}, 0);
}

hotloop_status hotloop_recurrent_backward(const hotloop_context *context, const hotloop_recurrent *layer, const void *x,
                                          const void *w_ih, const void *w_hh, const void *bias, const uint8_t *mask,
                                          const void *saved, const void *dy, const void *dh, const void *dc, void *dx,
                                          void *dw_ih, void *dw_hh, void *dbias, void *dh0, void *dc0) {
  return checked(context, (Arguments){layer, x, w_ih, w_hh, bias, mask, saved, dh0, dc0, dy, dh, dc, dx, dw_ih, dw_hh, dbias}, 1);
}
