//! The segmented product as a call of its own.

use std::fmt;
use std::marker::PhantomData;

use forebay_shared::program::{
    Choice, Dispatch, ExpertMatMul, ExpertMatMulTransposed, ExpertSet, ExpertWeightGradient, Norm,
    Segments, View,
};

use super::blueprint::{Blueprint, ProgramId, sizes};
use super::board::{Board, Parameters, Pass};
use super::{Element, Gradients, Stack, Wanted, check_length};
use crate::{Error, Options};

/// Weights `W [E, N, K]` on a board, which multiply the segments of an input `X [M, K]`.
///
/// Expert `e` has the rows from `offsets[e]` up to `offsets[e + 1]`, which may be none. So the
/// `E + 1` offsets start at 0, never fall, and end at `M`. Any others are refused.
pub struct SegmentedGemm<T> {
    pub(super) board: Board,
    parameters: Parameters<1>,
    shape: [usize; 3],
    pub(super) routes: View,
    /// These two hold `X` or `dX`, and `Y` or `dY`.
    input: View,
    output: View,
    pub(super) forward: ProgramId,
    input_gradient: ProgramId,
    weight_gradient: ProgramId,
    element: PhantomData<T>,
}

impl<T: Element> SegmentedGemm<T> {
    /// Starts a board with these weights, and with room for inputs of `max_rows` rows.
    pub fn new(options: &Options, weights: Stack<'_, T>, max_rows: usize) -> Result<Self, Error> {
        let shape @ [experts, outputs, inputs] = sizes(weights.shape)?;
        check_length("W", weights.values, &weights.shape)?;
        let mut plan = Blueprint::new(options, max_rows)?;
        let parameters = Parameters::new(&mut plan, T::TYPE, [shape]);
        let [routes, input, output] =
            [Choice::WORDS, inputs, outputs].map(|width| plan.buffer(width));
        let (packed, segments) =
            (plan.packed(1, T::TYPE, inputs), Segments { routes, first: 0, experts });

        let ([stack], format_code) = (parameters.weights, T::TYPE.activation_format() as u32);
        let ops = [
            Dispatch { segments, input, norm: Norm::NONE, format_code, out: packed }.into(),
            ExpertMatMul { segments, packed, stack, out: output }.into(),
        ];
        let forward = plan.program(&[routes, input], &ops, &[output]);
        let op =
            ExpertMatMulTransposed { segments, input: output, stack, out: input, accumulate: 0 };
        let input_gradient = plan.program(&[routes, output], &[op.into()], &[input]);
        let op = ExpertWeightGradient {
            segments,
            gradient: output,
            input,
            stack: parameters.gradients[0],
        };
        let weight_gradient = plan.program(&[routes, input, output], &[op.into()], &[]);

        let mut board = Board::start(&plan, T::TYPE)?;
        board.write_stack(stack, weights.values)?;
        let (shape, element) = (weights.shape, PhantomData);
        Ok(Self {
            board,
            parameters,
            shape,
            routes,
            input,
            output,
            forward,
            input_gradient,
            weight_gradient,
            element,
        })
    }

    /// `Y [M, N]`, in which each segment of `x` is multiplied by its expert's matrix, transposed.
    pub fn forward(&mut self, x: &[T], offsets: &[usize]) -> Result<Vec<T>, Error> {
        let (rows, chosen) = self.write_segments(x, offsets)?;
        self.board.write(self.input, x);
        self.board.run(self.forward, Pass::Forward, rows, chosen)?;
        Ok(self.board.read(self.output, rows))
    }

    /// The gradients of `X` and of `W`, given `dY [M, N]`. That of `W` replaces any earlier one.
    pub fn backward(
        &mut self,
        x: &[T],
        offsets: &[usize],
        dy: &[T],
        wanted: Wanted,
    ) -> Result<Gradients<T>, Error> {
        let (rows, chosen) = self.write_segments(x, offsets)?;
        check_length("dY", dy, &[rows, self.shape[1]])?;
        self.board.write(self.output, dy);
        if wanted.weights {
            self.board.write(self.input, x);
            self.board.run(self.weight_gradient, Pass::Backward, rows, chosen)?;
            if rows == 0 {
                self.board.clear_stack(self.parameters.gradients[0])?;
            }
            self.parameters.has_gradients = true;
        }
        if wanted.input {
            self.board.run(self.input_gradient, Pass::Backward, rows, chosen)?;
        }
        let input = wanted.input.then(|| self.board.read(self.input, rows));
        Ok(Gradients { input, router_logits: None })
    }

    /// A copy of `dW [E, N, K]` from the last backward pass that wanted it: zeros for an expert that
    /// had no rows.
    pub fn weight_gradient(&mut self) -> Result<Vec<f32>, Error> {
        self.parameters.check_gradients()?;
        self.board.read_stack(self.parameters.gradients[0])
    }

    /// `W -= rate * dW`, on the board.
    pub fn sgd_step(&mut self, learning_rate: f32) -> Result<(), Error> {
        self.parameters.sgd_step(&mut self.board, learning_rate)
    }

    /// A copy of `W`.
    pub fn weights(&mut self) -> Result<Vec<T>, Error> {
        self.board.read_stack(self.parameters.weights[0])
    }

    /// Replaces `W`, for an optimiser of the caller's own.
    pub fn set_weights(&mut self, weights: &[T]) -> Result<(), Error> {
        check_length("W", weights, &self.shape)?;
        self.board.write_stack(self.parameters.weights[0], weights)
    }

    /// Returns the number of rows, and the experts that have some.
    fn write_segments(&self, x: &[T], offsets: &[usize]) -> Result<(usize, ExpertSet), Error> {
        let [experts, _, inputs] = self.shape;
        let rows = x.len() / inputs;
        check_length("X", x, &[rows, inputs])?;
        check_offsets(offsets, experts, rows)?;
        self.board.check_rows(rows)?;
        let segment = |expert: usize| offsets[expert]..offsets[expert + 1];
        let choices = (0..experts).flat_map(|expert| {
            segment(expert).map(move |row| Choice {
                expert: expert as u32,
                weight: 1.0,
                slot: row as u32,
            })
        });
        self.board.write::<f32>(self.routes, bytemuck::cast_slice(&Vec::from_iter(choices)));
        Ok((rows, (0..experts).filter(|&expert| !segment(expert).is_empty()).collect()))
    }
}

fn check_offsets(offsets: &[usize], experts: usize, rows: usize) -> Result<(), Error> {
    let fault = if offsets.len() != experts + 1 {
        format!("there are {} of them", offsets.len())
    } else if let Some(at) = offsets.windows(2).position(|pair| pair[0] > pair[1]) {
        format!("they fall from {} to {} at expert {at}", offsets[at], offsets[at + 1])
    } else if (offsets[0], offsets[experts]) != (0, rows) {
        format!("they run from {} to {}", offsets[0], offsets[experts])
    } else {
        return Ok(());
    };
    Err(Error::usage(format!(
        "the segment offsets are bad: {fault}\ngive {} that start at 0, never fall, and end at the {rows} rows of X",
        experts + 1
    )))
}

impl<T> fmt::Debug for SegmentedGemm<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SegmentedGemm").field("shape", &self.shape).finish_non_exhaustive()
    }
}
