/* The choice of a kernel for each pass, as in kernels/conv_passes.py. */
#include <string.h>

#include "calls.h"

typedef struct {
  const hotloop_conv *conv;
  int backward;
  const void *x, *w, *bias, *y, *dx, *dw, *dbias; /* going backward, y is dy */
} Arguments;

static hotloop_status window_of(const hotloop_conv *c, window_Window *window) {
  if (!c) return HOTLOOP_NULL;
  if (!routines_of(c->dtype)) return HOTLOOP_BAD_VALUE;
  if (c->rank < 1 || c->rank > 3 || c->batch < 0 || c->channels < 1 || c->filters < 1 || c->groups < 1 ||
      c->channels % c->groups || c->filters % c->groups)
    return HOTLOOP_BAD_SHAPE;
  window_Axis none = {1, 1, 1, 1, 0, 0, 1}, axes[3] = {none, none, none};
  double work = (double)(c->batch ? c->batch : 1) * c->channels * c->filters;
  for (int i = 0; i < c->rank; i++) {
    window_Axis a = {c->size[i], c->kernel[i], c->stride[i], c->dilation[i], c->pad_before[i], c->pad_after[i]};
    if (a.size < 1 || a.taps < 1 || a.stride < 1 || a.dilation < 1 || a.before < 0 || a.after < 0) return HOTLOOP_BAD_SHAPE;
    if ((double)a.size + a.before + a.after + (double)a.taps * a.dilation > LARGEST_SIZE) return HOTLOOP_TOO_LARGE;
    int64_t last = a.size + a.before + a.after - (a.taps - 1) * a.dilation - 1;
    if (last < 0) return HOTLOOP_BAD_SHAPE;
    a.out = last / a.stride + 1;
    axes[3 - c->rank + i] = a;
    work *= (double)a.taps * (a.size > a.out ? a.size : a.out);
  }
  *window = (window_Window){c->batch, c->channels, axes[0], axes[1], axes[2]};
  return work > 0x1p56 ? HOTLOOP_TOO_LARGE : HOTLOOP_OK;
}

static window_Strides dense(const hotloop_conv *c, int64_t channels, int64_t d, int64_t h, int64_t w) {
  int64_t pixel = c->channels_last ? channels : 1;
  return (window_Strides){channels * d * h * w, c->channels_last ? 1 : d * h * w, h * w * pixel, w * pixel, pixel};
}

/* Fills in the transforms of each axis. The library has those of 3 taps and of 1, at a stride of 1. */
static int has_transforms(const Routines *r, const conv_winograd_plan_Plan *p, Code transforms[3][3]) {
  const window_Axis axes[] = {p->direct.window.d, p->direct.window.h, p->direct.window.w};
  const int64_t tiles[] = {p->d.m, p->h.m, p->w.m};
  for (int i = 0; i < 3; i++) {
    if (axes[i].stride != 1 || (axes[i].taps != 1 && axes[i].taps != 3) || tiles[i] > (int64_t)COUNT(r->transforms[0])) return 0;
    if (i || axes[i].taps > 1) memcpy(transforms[i], r->transforms[p->direct.kind][tiles[i] - 1], sizeof *transforms);
  }
  return 1;
}

/* The source and the dest are as in the plan. The weight gradient writes `weights` and `bias`. */
static hotloop_status pass(Call *call, const hotloop_conv *c, window_Window v, int kind, const void *source,
                           const void *weights, const void *bias, const void *dest) {
  const Routines *r = routines_of(c->dtype);
  window_Strides x = dense(c, c->channels, v.d.size, v.h.size, v.w.size), y = dense(c, c->filters, v.d.out, v.h.out, v.w.out);
  window_Strides w = dense(c, c->channels / c->groups, v.d.taps, v.h.taps, v.w.taps);
  conv_direct_plan_Plan plan = {kind, c->dtype, v, c->filters, c->groups, x, y, w, c->filters / c->groups * w.n};
  if (kind == BACKWARD_DATA) plan.source = y, plan.dest = x, plan.weights.n = w.c, plan.weights.c = w.n;
  if (PLAN_CONV(&plan)) return HOTLOOP_TOO_LARGE;

  int for_weights = kind == BACKWARD_WEIGHTS;
  int64_t a = WORD(source), b = WORD(for_weights ? dest : weights), third = WORD(for_weights ? weights : bias);
  int64_t last = WORD(for_weights ? bias : dest), product = WORD(r->tile_product);
  conv_depthwise_plan_Plan lanewise = {plan};
  conv_winograd_plan_Plan winograd = {plan};
  Code transforms[3][3] = {0};
  /* The kernels of the data take two more arguments: no activation, and no packed weights. */
  if (c->groups > 1 && PLAN_LANEWISE(&lanewise)) {
    LAUNCH(call, r->lanewise[for_weights], &lanewise.schedule, WORD(&lanewise), a, b, third, last, 0, 0);
    return HOTLOOP_OK;
  }
  int tiled = !c->direct && weights && PLAN_WINOGRAD(&winograd) == CHOSEN && has_transforms(r, &winograd, transforms);
  if (for_weights) {
    if (tiled)
      LAUNCH(call, r->winograd[1], &winograd.schedule, WORD(&winograd), product, WORD(transforms), a, b, third, last);
    else
      LAUNCH(call, r->direct[1], &plan.schedule, WORD(&plan), product, a, b, third, last);
    return HOTLOOP_OK;
  }
  /* After Winograd's kernel, the direct one computes only the pixels that the selection map has gained. */
  int64_t map = tiled ? WORD(temporary(call, winograd.selection_bytes)) : 0;
  if (tiled) {
    LAUNCH(call, r->screening, &winograd.screening, WORD(&winograd), map, a, b, 0);
    LAUNCH(call, r->winograd[0], &winograd.schedule, WORD(&winograd), product, WORD(transforms), map, a, b, third, last, 0, 0);
  }
  LAUNCH(call, r->direct[0], &plan.schedule, WORD(&plan), plan.thin ? WORD(r->thin_product) : product, map, a, b, third, last, 0, 0);
  return HOTLOOP_OK;
}

static double weight_count(const hotloop_conv *c, window_Window v) {
  return (double)c->filters * (c->channels / c->groups) * v.d.taps * v.h.taps * v.w.taps;
}

static hotloop_status body(Call *call, const void *arguments) {
  const Arguments *a = arguments;
  window_Window v;
  TRY(window_of(a->conv, &v));
  if (!v.batch) {
    if (call->context && a->dw) memset((void *)a->dw, 0, weight_count(a->conv, v) * a->conv->dtype);
    if (call->context && a->dbias) memset((void *)a->dbias, 0, a->conv->filters * a->conv->dtype);
    return HOTLOOP_OK;
  }
  if (!a->backward) return pass(call, a->conv, v, FORWARD, a->x, a->w, a->bias, a->y);
  if (a->dw || a->dbias) TRY(pass(call, a->conv, v, BACKWARD_WEIGHTS, a->x, a->dw, a->dbias, a->y));
  return a->dx ? pass(call, a->conv, v, BACKWARD_DATA, a->y, a->w, NULL, a->dx) : HOTLOOP_OK;
}

static hotloop_status checked(const hotloop_context *context, Arguments a) {
  window_Window v;
  TRY(window_of(a.conv, &v));
  int64_t size = a.conv->dtype, filters = a.conv->filters;
  double x = (double)v.batch * v.channels * v.d.size * v.h.size * v.w.size, w = weight_count(a.conv, v);
  double y = (double)v.batch * filters * v.d.out * v.h.out * v.w.out;
  return RUN(context, body, &a, {a.x, x, size, READ}, {a.w, w, size, READ}, {a.bias, filters, size, OPTIONAL},
             {a.y, y, size, a.backward ? READ : WRITTEN}, {a.dx, x, size, WRITTEN | OPTIONAL},
             {a.dw, w, size, WRITTEN | OPTIONAL}, {a.dbias, filters, size, WRITTEN | OPTIONAL});
}

hotloop_status hotloop_conv_outputs(const hotloop_conv *conv, int64_t outputs[3]) {
  window_Window v;
  TRY(outputs ? window_of(conv, &v) : HOTLOOP_NULL);
  const int64_t all[] = {v.d.out, v.h.out, v.w.out};
  memcpy(outputs, all + 3 - conv->rank, conv->rank * sizeof *outputs);
  return HOTLOOP_OK;
}

static hotloop_status all_passes(Call *call, const void *conv) {
  TRY(body(call, &(Arguments){conv, .w = conv}));
  TRY(body(call, &(Arguments){conv, 1, .dbias = conv}));
  return body(call, &(Arguments){conv, 1, .w = conv, .dx = conv, .dw = conv});
}

hotloop_status hotloop_conv_workspace(const hotloop_conv *conv, int64_t threads, size_t *bytes) {
  return measure(all_passes, conv, threads, bytes);
}

hotloop_status hotloop_conv_forward(const hotloop_context *context, const hotloop_conv *conv, const void *x,
                                    const void *w, const void *bias, void *y) {
  return checked(context, (Arguments){conv, 0, x, w, bias, y});
}

hotloop_status hotloop_conv_backward(const hotloop_context *context, const hotloop_conv *conv, const void *dy,
                                     const void *x, const void *w, void *dx, void *dw, void *dbias) {
  return checked(context, (Arguments){conv, 1, x, w, NULL, dy, dx, dw, dbias});
}
