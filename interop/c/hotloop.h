/* hotloop's CPU kernels for C. Link with -lhotloop.

Arrays are dense and row-major, hold reals of the call's dtype unless they are declared otherwise, and are aligned to it.
Results share no memory with other arrays. Every function returns HOTLOOP_OK, or an error and has then written nothing.
The library allocates nothing, starts no thread and keeps no state: calls with different workspaces may run at once. */
#ifndef HOTLOOP_H
#define HOTLOOP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  HOTLOOP_OK,
  HOTLOOP_NULL,      /* a pointer that is needed is NULL */
  HOTLOOP_BAD_VALUE, /* a dtype, a cell, a reduction, a number or the count of threads */
  HOTLOOP_BAD_SHAPE,
  HOTLOOP_TOO_LARGE,
  HOTLOOP_UNALIGNED,
  HOTLOOP_OVERLAP,
  HOTLOOP_BAD_INDEX,
  HOTLOOP_SMALL_WORKSPACE
} hotloop_status;

const char *hotloop_message(hotloop_status status);

/* The CPU that the library was compiled for. On one that lacks its instructions, a kernel ends the process. */
const char *hotloop_cpu(void);

typedef enum { HOTLOOP_FLOAT32 = 4, HOTLOOP_FLOAT64 = 8 } hotloop_dtype;

/* Calls task(job, i) once for each i below count, in any order and on any threads, and returns when all have ended. */
typedef void (*hotloop_parallel)(void *pool, void (*task)(void *job, int64_t i), void *job, int64_t count);

/* What a call may use. Results do not depend on the threads. */
typedef struct {
  void *workspace; /* with any contents and alignment */
  size_t workspace_bytes;
  int64_t threads;           /* 1 to 1024: the most that `parallel` is asked for */
  hotloop_parallel parallel; /* with one thread it may be NULL */
  void *pool;                /* is passed to it */
} hotloop_context;

/* Convolution, as in PyTorch: x (batch, channels, *size), w (filters, channels / groups, *kernel), y (batch, filters,
*outputs). With channels_last, which is faster, the second axis of each of the three comes last in memory. */
typedef struct {
  int64_t dtype, channels_last;
  int64_t batch, channels, filters, groups;
  int64_t rank; /* 1 to 3: the entries of these that are read */
  int64_t size[3], kernel[3], stride[3], dilation[3], pad_before[3], pad_after[3];
  int64_t direct; /* never to use Winograd's algorithm, whose errors are about 1e-5 in float32 */
} hotloop_conv;

hotloop_status hotloop_conv_outputs(const hotloop_conv *conv, int64_t outputs[3]);

/* Each such size serves both passes. */
hotloop_status hotloop_conv_workspace(const hotloop_conv *conv, int64_t threads, size_t *bytes);

/* bias (filters) may be NULL. */
hotloop_status hotloop_conv_forward(const hotloop_context *context, const hotloop_conv *conv, const void *x,
                                    const void *w, const void *bias, void *y);

/* Any of dx, dw and dbias may be NULL. */
hotloop_status hotloop_conv_backward(const hotloop_context *context, const hotloop_conv *conv, const void *dy,
                                     const void *x, const void *w, void *dx, void *dw, void *dbias);

/* A recurrent layer with PyTorch's gates: x (batch, steps, features), w_ih (G, features), w_hh (G, hidden), y (batch,
steps, hidden), states (batch, hidden). G is 4 * hidden for an LSTM, whose bias (G) is the sum of PyTorch's two. For a
GRU it is 3 * hidden, the bias (2, G) has both, and what concerns c is NULL. */
typedef enum { HOTLOOP_LSTM, HOTLOOP_GRU } hotloop_cell;

typedef struct {
  int64_t dtype, cell;
  int64_t batch, steps, features, hidden;
  int64_t reverse;
} hotloop_recurrent;

hotloop_status hotloop_recurrent_workspace(const hotloop_recurrent *layer, int64_t threads, size_t *bytes);

/* Of `saved`, which carries a forward pass over to its backward pass. */
hotloop_status hotloop_recurrent_saved(const hotloop_recurrent *layer, size_t *bytes);

/* Where mask (batch, steps) is 0, y is 0 and the state is carried over. NULL stands for no mask, for zeros as bias, h0
and c0, and for no interest in the last h and c, and in saved. */
hotloop_status hotloop_recurrent_forward(const hotloop_context *context, const hotloop_recurrent *layer, const void *x,
                                         const void *w_ih, const void *w_hh, const void *bias, const uint8_t *mask,
                                         const void *h0, const void *c0, void *y, void *h, void *c, void *saved);

/* The first arrays are those of the forward call. NULL stands for zeros as dy, dh and dc; any result may be NULL. */
hotloop_status hotloop_recurrent_backward(const hotloop_context *context, const hotloop_recurrent *layer, const void *x,
                                          const void *w_ih, const void *w_hh, const void *bias, const uint8_t *mask,
                                          const void *saved, const void *dy, const void *dh, const void *dc, void *dx,
                                          void *dw_ih, void *dw_hh, void *dbias, void *dh0, void *dc0);

/* Huber's loss of `count` predictions. Weights are like them, or NULL; a zero weight hides a NaN. */
typedef enum { HOTLOOP_NONE, HOTLOOP_SUM, HOTLOOP_MEAN } hotloop_reduction;

typedef struct {
  int64_t dtype, reduction, count;
  double delta;
} hotloop_huber;

hotloop_status hotloop_huber_workspace(const hotloop_huber *huber, int64_t threads, size_t *bytes);

/* loss is one real; or with HOTLOOP_NONE, `count` of them. */
hotloop_status hotloop_huber_forward(const hotloop_context *context, const hotloop_huber *huber, const void *predictions,
                                     const void *labels, const void *weights, void *loss);

/* dloss is like the loss, or NULL for ones. Either result may be NULL. */
hotloop_status hotloop_huber_backward(const hotloop_context *context, const hotloop_huber *huber, const void *dloss,
                                      const void *predictions, const void *labels, const void *weights,
                                      void *dpredictions, void *dlabels);

/* A step of Adam, as in PyTorch, for `count` parameters. The moments start as zeros, and steps count from 1. */
typedef struct {
  int64_t dtype, count, step;
  double lr, beta1, beta2, eps, weight_decay;
  int64_t decoupled_weight_decay;
} hotloop_adam;

hotloop_status hotloop_adam_workspace(const hotloop_adam *adam, int64_t threads, size_t *bytes);
hotloop_status hotloop_adam_step(const hotloop_context *context, const hotloop_adam *adam, const void *grad, void *param,
                                 void *exp_avg, void *exp_avg_sq);

/* var = sign(u) * max(|u| - alpha * l1, 0) / (1 + alpha * l2), where u = var - alpha * grad, for var (rows, width). */
typedef struct {
  int64_t dtype, rows, width;
  int64_t count; /* of the rows of grad */
  double alpha, l1, l2;
  int64_t sum_duplicates; /* or else a row that is listed twice is updated twice, in order */
} hotloop_proximal;

hotloop_status hotloop_proximal_workspace(const hotloop_proximal *proximal, int64_t threads, size_t *bytes);

/* Row k of grad belongs to the row indices[k]. Without indices, grad is like var, and count must equal rows. */
hotloop_status hotloop_proximal_step(const hotloop_context *context, const hotloop_proximal *proximal, const void *grad,
                                     const int64_t *indices, void *var);

#ifdef __cplusplus
}
#endif
#endif
