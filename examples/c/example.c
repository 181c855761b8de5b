/* A training step of a convolution and an LSTM on two threads of our own, and a sparse update.

  hotloop export lib
  cc examples/c/example.c -Ilib -Llib -Wl,-rpath,lib -lhotloop -lm -pthread -o example && ./example */
#include <hotloop.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 2, N = 8, T = 50, F = 16, K = 32, H = 48, TAPS = 3 };

static void check(hotloop_status status) {
  if (status) fprintf(stderr, "hotloop: %s\n", hotloop_message(status)), exit(1);
}

typedef struct {
  void (*task)(void *, int64_t);
  void *job;
  int64_t i;
} Work;

static void *work(void *own) {
  Work *w = own;
  w->task(w->job, w->i);
  return NULL;
}

/* A real program would keep its threads. */
static void parallel(void *pool, void (*task)(void *, int64_t), void *job, int64_t count) {
  pthread_t threads[THREADS];
  Work each[THREADS];
  (void)pool;
  for (int i = 1; i < count; i++) {
    each[i] = (Work){task, job, i};
    if (pthread_create(threads + i, NULL, work, each + i)) exit(1);
  }
  task(job, 0);
  for (int i = 1; i < count; i++) pthread_join(threads[i], NULL);
}

static float *wave(size_t count, double scale) {
  float *values = malloc(count * sizeof *values);
  for (size_t i = 0; i < count; i++) values[i] = scale * sin((double)i * i);
  return values;
}

static void show(const char *name, const float *values, size_t count) {
  double sum = 0;
  for (size_t i = 0; i < count; i++) sum += values[i] * cos(i);
  printf("%s %.9g\n", name, sum);
}

static void reserve(hotloop_context *context, const size_t *bytes, hotloop_status status) {
  check(status);
  if (*bytes > context->workspace_bytes) context->workspace = realloc(context->workspace, context->workspace_bytes = *bytes);
}

int main(void) {
  hotloop_conv conv = {.dtype = HOTLOOP_FLOAT32, .channels_last = 1, .batch = N, .channels = F, .filters = K, .groups = 1,
                       .rank = 1, .size = {T}, .kernel = {TAPS}, .stride = {1}, .dilation = {1}, .pad_before = {TAPS - 1}};
  hotloop_recurrent lstm = {.dtype = HOTLOOP_FLOAT32, .cell = HOTLOOP_LSTM, .batch = N, .steps = T, .features = K, .hidden = H};
  hotloop_huber huber = {.dtype = HOTLOOP_FLOAT32, .reduction = HOTLOOP_SUM, .count = N * T * H, .delta = 0.5};
  hotloop_adam adam = {.dtype = HOTLOOP_FLOAT32, .count = K * TAPS * F, .step = 1, .lr = 0.01, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-3};
  hotloop_proximal proximal = {.dtype = HOTLOOP_FLOAT32, .rows = N * T, .width = F, .count = 3, .alpha = 0.5, .l1 = 0.5, .l2 = 2};

  hotloop_context context = {.threads = THREADS, .parallel = parallel};
  size_t bytes;
  reserve(&context, &bytes, hotloop_conv_workspace(&conv, THREADS, &bytes));
  reserve(&context, &bytes, hotloop_recurrent_workspace(&lstm, THREADS, &bytes));
  reserve(&context, &bytes, hotloop_huber_workspace(&huber, THREADS, &bytes));
  reserve(&context, &bytes, hotloop_adam_workspace(&adam, THREADS, &bytes));
  reserve(&context, &bytes, hotloop_proximal_workspace(&proximal, THREADS, &bytes));
  check(hotloop_recurrent_saved(&lstm, &bytes));

  float *x = wave(N * T * F, 1), *w = wave(adam.count, 0.2), *w_ih = wave(4 * H * K, 0.2), *w_hh = wave(4 * H * H, 0.1);
  float *z = wave(N * T * K, 0), *y = wave(huber.count, 0), *labels = wave(huber.count, 1), *saved = malloc(bytes), loss;
  check(hotloop_conv_forward(&context, &conv, x, w, NULL, z));
  check(hotloop_recurrent_forward(&context, &lstm, z, w_ih, w_hh, NULL, NULL, NULL, NULL, y, NULL, NULL, saved));
  check(hotloop_huber_forward(&context, &huber, y, labels, NULL, &loss));
  show("loss", &loss, 1);

  float *dy = wave(huber.count, 0), *dz = wave(N * T * K, 0), *dw = wave(adam.count, 0);
  check(hotloop_huber_backward(&context, &huber, NULL, y, labels, NULL, dy, NULL));
  check(hotloop_recurrent_backward(&context, &lstm, z, w_ih, w_hh, NULL, NULL, saved, dy, NULL, NULL, dz, NULL, NULL, NULL, NULL, NULL));
  check(hotloop_conv_backward(&context, &conv, dz, x, w, NULL, dw, NULL));
  show("dw", dw, adam.count);

  check(hotloop_adam_step(&context, &adam, dw, w, wave(adam.count, 0), wave(adam.count, 0)));
  show("w", w, adam.count);
  check(hotloop_proximal_step(&context, &proximal, labels, (const int64_t[]){7, 2, 7}, x));
  show("x", x, N * T * F);
}
