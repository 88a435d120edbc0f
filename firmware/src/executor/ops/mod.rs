//! The operations. Each acquires its pages, cuts its work into tiles and calls the kernels.
//! `docs/operations.md` says how to add one.

#![deny(unsafe_code)]

mod attention;
mod compress;
mod convolve;
mod delta_net;
mod dot_gate;
mod engine_gemm;
mod exchange;
mod experts;
mod heads;
mod matmul;
mod matrix;
mod mla;
mod norm;
mod recurrent;
mod rope;
mod rows;
mod sparse;
mod streams;
mod transposed;
mod vector;

use forebay_shared::device::Failure;
use forebay_shared::only_kinds_in;
use forebay_shared::program::Op;

use super::operands::Operands;
use super::step::Step;
use crate::image::OPERATIONS;

pub(super) fn run(
    step: &mut Step<'_, '_>,
    op: &Op,
    operands: &Operands<'_>,
) -> Result<(), Failure> {
    only_kinds_in!(
        OPERATIONS,
        match op {
            Op::Lookup(op) => rows::lookup(step, op, operands),
            Op::Normalize(op) => norm::normalize(step, op, operands),
            Op::Pack(op) => matmul::pack(step, op, operands),
            Op::MatMul(op) => matmul::multiply(step, op, operands),
            Op::MatMulTransposed(op) => transposed::multiply(step, op, operands),
            Op::Combine(op) => rows::combine(step, op, operands),
            Op::AddBias(op) => rows::add_bias(step, op, operands),
            Op::Activate(op) => rows::activate(step, op, operands),
            Op::UnweightedNorm(op) => norm::unweighted(step, op, operands),
            Op::Scale(op) => rows::scale(step, op, operands),
            Op::SoftCap(op) => rows::soft_cap(step, op, operands),
            Op::Clamp(op) => rows::clamp(step, op, operands),
            Op::RopeTable(op) => rope::table(step, op, operands, |position| position),
            Op::GroupRopeTable(op) => rope::group_table(step, op, operands),
            Op::Rope(op) => rope::rotate::<false>(step, op, operands),
            Op::RopeTail(op) => rope::rotate::<true>(step, &op.rope, operands),
            Op::Compress(op) => compress::compress(step, op, operands),
            Op::MixStreams(op) => streams::mix(step, op, operands),
            Op::HyperGates(op) => streams::hyper_gates(step, op, operands),
            Op::ScaleByPosition(op) => rope::scale_by_position(step, op, operands),
            Op::Attention(op) => attention::attend(step, op, operands),
            Op::Convolve(op) => convolve::convolve(step, op, operands),
            Op::DilatedConvolve(op) => convolve::dilated(step, op, operands),
            Op::DotGate(op) => dot_gate::apply(step, op, operands),
            Op::Extract(op) => rows::extract(step, op, operands),
            Op::MatMulHeads(op) => heads::multiply(step, op, operands),
            Op::LatentAttention(op) => mla::attend(step, op, operands),
            Op::IndexTopK(op) => sparse::top_k(step, op, operands),
            Op::SparseAttention(op) => sparse::attend(step, op, operands),
            Op::Concatenate(op) => sparse::concatenate(step, op, operands),
            Op::DeltaRule(op) => delta_net::apply(step, op, operands),
            Op::Exchange(op) => exchange::exchange(step, op, operands),
            Op::Select(op) => rows::select(step, op, operands),
            Op::Route(op) => experts::route(step, op, operands),
            Op::CacheAwareRoute(op) => experts::cache_aware_route(step, op, operands),
            Op::HashRoute(op) => experts::hash_route(step, op, operands),
            Op::ScaleRoutes(op) => experts::scale_routes(step, op, operands),
            Op::Announce(op) => experts::announce(step, op, operands),
            Op::Dispatch(op) =>
                experts::with_kernels(step, |it| experts::dispatch(it, op, operands)),
            Op::ExpertMatMul(op) => {
                experts::with_kernels(step, |it| experts::multiply(it, op, operands))
            }
            Op::ExpertMatMulKn(op) => {
                experts::with_kernels(step, |it| experts::multiply_kn(it, op, operands))
            }
            Op::ExpertBias(op) => experts::add_bias(step, op, operands),
            Op::ExpertScale(op) => experts::scale(step, op, operands),
            Op::ExpertGate(op) => experts::with_kernels(step, |it| experts::gate(it, op, operands)),
            Op::Mix(op) => experts::mix(step, op, operands),
            Op::Share(op) => {
                rows::sync_cache(step, op, operands);
                Ok(())
            }
            Op::Scatter(op) => experts::scatter(step, op, operands),
            Op::ExpertMatMulTransposed(op) => {
                experts::with_kernels(step, |it| experts::multiply_transposed(it, op, operands))
            }
            Op::ExpertWeightGradient(op) => {
                experts::with_kernels(step, |it| experts::weight_gradient(it, op, operands))
            }
            Op::GateGradient(op) => experts::gate_gradient(step, op, operands),
            Op::RouteGradient(op) => experts::route_gradient(step, op, operands),
            Op::Descend(op) => experts::sgd_step(step, op, operands),
        },
        // The plan had none when it was loaded, so the host has changed it since.
        Err(Failure::Unsupported)
    )
}
