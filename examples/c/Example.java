// A convolution and Huber's loss from Java 17, on Java's own threads.
//
//   hotloop export lib
//   javac --add-modules jdk.incubator.foreign -d . examples/c/Example.java
//   java --add-modules jdk.incubator.foreign --enable-native-access=ALL-UNNAMED -Djava.library.path=lib Example
import static java.lang.invoke.MethodType.methodType;
import static jdk.incubator.foreign.CLinker.*;

import java.lang.invoke.*;
import java.util.*;
import java.util.stream.*;
import jdk.incubator.foreign.*;

public class Example {
  static final long FLOAT32 = 4, SUM = 1, THREADS = 2, N = 8, T = 50, F = 16, K = 32, TAPS = 3;
  static final CLinker LINKER = CLinker.getInstance();
  static final ResourceScope SCOPE = ResourceScope.globalScope();
  static final MethodHandle TASK = LINKER.downcallHandle(
      methodType(void.class, MemoryAddress.class, long.class), FunctionDescriptor.ofVoid(C_POINTER, C_LONG_LONG));

  /** Calls a function whose arguments are longs, memory or null, and checks its status. */
  static void call(String name, Object... given) throws Throwable {
    var args = Arrays.stream(given)
        .map(a -> a instanceof Long ? a : a == null ? MemoryAddress.NULL : ((Addressable) a).address()).toList();
    var type = methodType(int.class, args.stream().map(a -> a instanceof Long ? long.class : MemoryAddress.class).toArray(Class[]::new));
    var layouts = args.stream().map(a -> a instanceof Long ? C_LONG_LONG : C_POINTER).toArray(MemoryLayout[]::new);
    var address = SymbolLookup.loaderLookup().lookup(name).orElseThrow();
    int status = (int) LINKER.downcallHandle(address, type, FunctionDescriptor.of(C_INT, layouts)).invokeWithArguments(args);
    if (status != 0) throw new IllegalArgumentException(name + " returned " + status);
  }

  static void parallel(MemoryAddress pool, MemoryAddress task, MemoryAddress job, long count) {
    LongStream.range(0, count).parallel().forEach(i -> {
      try {
        TASK.invokeExact((Addressable) task, job, i);
      } catch (Throwable error) {
        throw new IllegalStateException(error);
      }
    });
  }

  /** Every field of the library's structs has 64 bits. */
  static MemorySegment struct(long... fields) {
    return SegmentAllocator.ofScope(SCOPE).allocateArray(C_LONG_LONG, fields);
  }

  static MemorySegment wave(long count, double scale) {
    var values = MemorySegment.allocateNative(4 * count, 64, SCOPE);
    for (long i = 0; i < count; i++) MemoryAccess.setFloatAtIndex(values, i, (float) (scale * Math.sin((double) i * i)));
    return values;
  }

  static void show(String name, MemorySegment memory) {
    float[] values = memory.toFloatArray();
    System.out.println(name + " " + IntStream.range(0, values.length).mapToDouble(i -> values[i] * Math.cos(i)).sum());
  }

  public static void main(String[] unused) throws Throwable {
    System.loadLibrary("hotloop");
    // dtype, channels_last, batch, channels, filters, groups, rank; size, kernel, stride, dilation, the two pads; direct
    var conv = struct(FLOAT32, 1, N, F, K, 1, 1, T, 0, 0, TAPS, 0, 0, 1, 0, 0, 1, 0, 0, TAPS - 1, 0, 0, 0, 0, 0, 0);
    var huber = struct(FLOAT32, SUM, N * T * K, Double.doubleToLongBits(0.5));
    var sizes = struct(0, 0);
    call("hotloop_conv_workspace", conv, THREADS, sizes);
    call("hotloop_huber_workspace", huber, THREADS, sizes.asSlice(8));
    var workspace = MemorySegment.allocateNative(Arrays.stream(sizes.toLongArray()).max().orElseThrow(), SCOPE);
    var type = methodType(void.class, MemoryAddress.class, MemoryAddress.class, MemoryAddress.class, long.class);
    var parallel = LINKER.upcallStub(MethodHandles.lookup().findStatic(Example.class, "parallel", type),
        FunctionDescriptor.ofVoid(C_POINTER, C_POINTER, C_POINTER, C_LONG_LONG), SCOPE);
    var context = struct(workspace.address().toRawLongValue(), workspace.byteSize(), THREADS, parallel.toRawLongValue(), 0);

    MemorySegment x = wave(N * T * F, 1), w = wave(K * TAPS * F, 0.2), labels = wave(N * T * K, 1);
    MemorySegment z = wave(N * T * K, 0), loss = wave(1, 0), dz = wave(N * T * K, 0), dw = wave(K * TAPS * F, 0);
    call("hotloop_conv_forward", context, conv, x, w, null, z);
    call("hotloop_huber_forward", context, huber, z, labels, null, loss);
    call("hotloop_huber_backward", context, huber, null, z, labels, null, dz, null);
    call("hotloop_conv_backward", context, conv, dz, x, w, null, dw, null);
    show("loss", loss);
    show("dw", dw);
  }
}
