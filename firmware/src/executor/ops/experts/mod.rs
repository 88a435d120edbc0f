//! Mixtures of experts: routing, segmented products, the weighted sum, and their gradients.
//!
//! Experts are multiplied in whatever order their pages arrive. That changes no bit, because each
//! choice keeps its output in a slot of its own until [`mix`] adds them in the order of the experts.

mod announce;
mod backward;
mod gradients;
mod product;
mod route;
mod segments;
mod slots;

pub(super) use announce::announce;
pub(super) use backward::{multiply_transposed, weight_gradient};
use forebay_shared::device::Failure;
use forebay_shared::program::ExpertKernel;
pub(super) use gradients::{descend, gate_gradient, route_gradient, scatter, share};
pub(super) use product::{add_bias, multiply};
pub(super) use route::route;
pub(super) use slots::{dispatch, gate, mix};

use crate::executor::step::Step;

/// Runs `work` with the kernels that the step has chosen for its experts.
pub(super) fn with_kernels<'s, 'a>(
    step: &mut Step<'s, 'a>,
    work: impl FnOnce(&mut Step<'s, 'a>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let usual = step.team.chip().kernels;
    step.team.use_kernels(match step.input.experts().kernel {
        ExpertKernel::SCALAR => crate::kernels::Kernels::SCALAR,
        ExpertKernel::VECTOR => usual.without_matrix_unit(),
        ExpertKernel::MATRIX => usual,
        _ => return Err(Failure::BadStep),
    });
    let outcome = work(step);
    step.team.use_kernels(usual);
    outcome
}
