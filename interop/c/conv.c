/* The passes of a convolution. kernels/cpu/conv/select.py chooses the algorithm, and the launches are those of
kernels/cpu/conv/passes.py. */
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

/* The arrays of one pass. The source and the dest are as in the plan. The weight gradient writes `weights` and `bias`. */
typedef struct {
  int64_t source, weights, bias, dest;
} PassArrays;

static void find_transforms(const Routines *r, const conv_winograd_plan_Plan *p, Code transforms[3][3]) {
  const window_Axis axes[] = {p->direct.window.d, p->direct.window.h, p->direct.window.w};
  const conv_winograd_plan_Tiling tilings[] = {p->d, p->h, p->w};
  int64_t kind = p->segments ? FORWARD : p->direct.kind;
  for (int i = 0; i < 3; i++)
    memcpy(transforms[i], r->transforms[kind][tilings[i].m - 1][tilings[i].taps - 1][axes[i].stride - 1][tilings[i].shift],
           sizeof *transforms);
}

/* The forward pass or the data gradient. Each kernel's last two arguments are no epilogue, and no packed weights. */
static void convolve(Call *call, const Routines *r, int algorithm, const conv_select_Choice *choice, PassArrays a) {
  const conv_direct_plan_Plan *direct = &choice->direct;
  const conv_winograd_plan_Plan *winograd = &choice->winograd;
  int64_t microkernel = WORD(r->tile_microkernel), selection_map = 0;
  if (algorithm == GEMM) {
    int64_t(*starts)[3] = temporary(call, direct->window.batch * sizeof *starts);
    for (int64_t n = 0; call->context && n < direct->window.batch; n++)
      starts[n][0] = 0, starts[n][1] = n * direct->source.n, starts[n][2] = n * direct->dest.n;
    LAUNCH(call, r->gemm, &choice->gemm.schedule, WORD(&choice->gemm), microkernel, a.weights, a.source, a.bias, a.dest,
           WORD(starts), 0, 0, 0, 0);
    return;
  }
  if (algorithm == DEPTHWISE) {
    LAUNCH(call, r->depthwise[0], &choice->depthwise.schedule, WORD(&choice->depthwise), a.source, a.weights, a.bias, a.dest, 0, 0);
    return;
  }
  if (algorithm == WINOGRAD) { /* the direct kernel then computes only the pixels that the guard has selected */
    Code transforms[3][3];
    find_transforms(r, winograd, transforms);
    selection_map = WORD(temporary(call, winograd->selection_bytes));
    LAUNCH(call, r->screening, &winograd->screening, WORD(winograd), selection_map, a.source, a.weights, 0);
    LAUNCH(call, winograd->segments ? r->winograd_1d : r->winograd[0], &winograd->schedule, WORD(winograd), microkernel,
           WORD(transforms), selection_map, a.source, a.weights, a.bias, a.dest, 0, 0);
  }
  LAUNCH(call, r->direct[0], &direct->schedule, WORD(direct), direct->thin ? WORD(r->thin_microkernel) : microkernel,
         selection_map, a.source, a.weights, a.bias, a.dest, 0, 0);
}

static void weight_gradient(Call *call, const Routines *r, int algorithm, const conv_select_Choice *choice, PassArrays a) {
  static const float single_one = 1;
  static const double double_one = 1;
  const conv_direct_plan_Plan *direct = &choice->direct;
  int64_t microkernel = WORD(r->tile_microkernel);
  if (algorithm == DEPTHWISE) {
    LAUNCH(call, r->depthwise[1], &choice->depthwise.schedule, WORD(&choice->depthwise), a.source, a.dest, a.weights, a.bias);
  } else if (algorithm == WINOGRAD) {
    Code transforms[3][3];
    find_transforms(r, &choice->winograd, transforms);
    LAUNCH(call, r->winograd[1], &choice->winograd.schedule, WORD(&choice->winograd), microkernel, WORD(transforms), a.source,
           a.dest, a.weights, a.bias);
  } else if (algorithm == DIRECT) {
    LAUNCH(call, r->direct[1], &direct->schedule, WORD(direct), microkernel, a.source, a.dest, a.weights, a.bias);
  } else {
    int64_t one = r->itemsize == sizeof(float) ? WORD(&single_one) : WORD(&double_one);
    for (int64_t n = 0; n < (call->context ? direct->window.batch : 1); n++) {
      int64_t x = a.source + n * direct->source.n * r->itemsize, dy = a.dest + n * direct->dest.n * r->itemsize;
      LAUNCH(call, r->gemm, &choice->gemm.schedule, WORD(&choice->gemm), microkernel, dy, x, 0, a.weights, 0, n > 0, 0, 0, 0);
      if (a.bias)
        LAUNCH(call, r->gemm, &choice->bias_gemm.schedule, WORD(&choice->bias_gemm), microkernel, one, dy, 0, a.bias, 0, n > 0, 0, 0, 0);
    }
  }
}

static hotloop_status pass(Call *call, const hotloop_conv *c, window_Window v, int kind, const void *source,
                           const void *weights, const void *bias, const void *dest) {
  window_Strides x = dense(c, c->channels, v.d.size, v.h.size, v.w.size), y = dense(c, c->filters, v.d.out, v.h.out, v.w.out);
  window_Strides w = dense(c, c->channels / c->groups, v.d.taps, v.h.taps, v.w.taps);
  conv_direct_plan_Plan plan = {kind, c->dtype, v, c->filters, c->groups, x, y, w, c->filters / c->groups * w.n};
  if (kind == BACKWARD_DATA) plan.source = y, plan.dest = x, plan.weights.n = w.c, plan.weights.c = w.n;
  conv_select_Choice choice = {c->direct ? NEVER_WINOGRAD : AUTO, kind == BACKWARD_WEIGHTS && !weights, plan};
  int algorithm = CHOOSE_CONV(&choice);
  if (algorithm == REFUSED) return HOTLOOP_TOO_LARGE;
  PassArrays arrays = {WORD(source), WORD(weights), WORD(bias), WORD(dest)};
  (kind == BACKWARD_WEIGHTS ? weight_gradient : convolve)(call, routines_of(c->dtype), algorithm, &choice, arrays);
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
  return body(call, &(Arguments){conv, 1, .w = conv, .dx = conv, .dw = conv, .dbias = conv});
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
