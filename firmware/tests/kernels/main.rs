//! Every kernel that this CPU can run, against the scalar kernels and against plain `f64` loops.

mod attention;
mod decoders;
mod elementwise;
mod gemm;
mod inputs;
mod mixers;
mod sparse;
