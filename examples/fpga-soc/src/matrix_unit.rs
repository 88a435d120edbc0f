//! The driver of `rtl/matrix_unit.v`.

use core::task::Poll;

use forebay_firmware::matrix_engine::{
    EngineCapabilities, GemmDescriptor, GemmLayout, GemmTicket, HardwareFault, MatrixEngine, RUN,
    WeightType, WeightTypes,
};

use crate::queue::CommandQueue;

pub struct MatrixUnit(pub CommandQueue);

// SAFETY: the unit writes only the result, and counts a GEMM as finished with its last write. It
// reads whole lines, and what lies past an operand's end has no effect.
unsafe impl MatrixEngine for MatrixUnit {
    fn capabilities(&self) -> EngineCapabilities {
        let types = WeightTypes::of(&[WeightType::Q8_0, WeightType::Q4_0]);
        let mut it = EngineCapabilities::new("matrix-unit").with_types(GemmLayout::Nt, types);
        it.max_m = 32;
        it.max_n = 0xffff;
        it.max_k = 0xfff * RUN as u32;
        it.alignment = 64;
        it.flags = 0;
        it
    }

    unsafe fn start(
        &self,
        _: usize,
        gemm: GemmDescriptor<'_>,
    ) -> Result<GemmTicket, HardwareFault> {
        let is_q4 = gemm.weight_type == WeightType::Q4_0;
        let command = [
            gemm.activations.as_ptr().expose_provenance(),
            gemm.activations.stride(),
            gemm.weights.as_ptr().expose_provenance(),
            gemm.out().as_ptr().expose_provenance(),
            (gemm.shape.n << 16) | (gemm.shape.k / RUN),
            (usize::from(is_q4) << 16) | gemm.shape.m,
        ];
        // SAFETY: the firmware has at most two GEMMs in flight, and lends their memory.
        Ok(GemmTicket(unsafe { self.0.push(command) }))
    }

    fn poll(&self, _: usize, ticket: GemmTicket) -> Poll<Result<(), HardwareFault>> {
        self.0.poll(ticket.0).map(Ok)
    }

    fn reset(&self, _: usize) {
        self.0.reset();
    }
}
