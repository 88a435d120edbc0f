//! Mixture of experts (MoE): routing, dispatch, grouped GEMM, the weighted sum, and their gradients.
//!
//! Experts are multiplied in whatever order their pages arrive. That changes no bit, because each
//! choice keeps its output in a choice slot of its own until [`mix`] adds them in the order of the
//! experts.

mod announce;
mod backward;
#[allow(unsafe_code, reason = "it splits an area by indices that it has checked")]
mod by_slots;
mod cache_aware;
mod dispatch;
mod gradients;
mod grouped_gemm;
mod hash_route;
mod kn_gemm;
mod route;
mod segments;

pub(super) use announce::announce;
pub(super) use backward::{multiply_transposed, weight_gradient};
pub(super) use cache_aware::cache_aware_route;
pub(super) use dispatch::{dispatch, gate, mix};
use forebay_shared::device::Failure;
use forebay_shared::program::ExpertKernel;
pub(super) use gradients::{gate_gradient, route_gradient, scatter, sgd_step};
pub(super) use grouped_gemm::{add_bias, multiply, scale};
pub(super) use hash_route::hash_route;
pub(super) use kn_gemm::multiply_kn;
pub(super) use route::{route, scale_routes};

use crate::executor::step::Step;

/// Runs `work` with the kernels that the step has chosen for its experts.
pub(super) fn with_kernels<'s, 'a>(
    step: &mut Step<'s, 'a>,
    work: impl FnOnce(&mut Step<'s, 'a>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let usual = step.workers.chip().kernels;
    step.workers.use_kernels(match step.input.experts().kernel {
        ExpertKernel::SCALAR => crate::kernels::Kernels::SCALAR,
        ExpertKernel::VECTOR => usual.without_matrix_unit(),
        ExpertKernel::MATRIX => usual,
        _ => return Err(Failure::BadStep),
    });
    let outcome = work(step);
    step.workers.use_kernels(usual);
    outcome
}
