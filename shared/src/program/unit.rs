//! The plan's choice, for each GEMM, between the cores and the matrix engine.

code! {
    /// The compute unit that an operation is assigned to. It lies in the operation's record, and is
    /// no part of what the operation computes.
    ///
    /// A step with fewer rows than the engine's `min_rows` stays on the cores in any case. On a `Pack`,
    /// `Dispatch` or `ExpertGate` of floats, anything but `CORES` says that the engine reads the
    /// packed rows.
    Unit {
        /// The CPU kernels.
        CORES = 0,
        /// The matrix engine, which gets the weights anew for each use.
        ENGINE = 1,
        /// The matrix engine, which keeps the weights in its own memory after their first use.
        ENGINE_PINNED = 2,
    }
}

impl Unit {
    pub(super) const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    pub(super) const fn bits(self) -> u32 {
        self.0
    }
}
