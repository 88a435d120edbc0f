//! The segmented (grouped) GEMM on its own, with its backward pass.

use std::fmt;
use std::marker::PhantomData;

use forebay_planner::graph::{Builder, Epilogue, Input, View};
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{Choice, Segments};

use super::arrays::{Gradients, Stack, Wanted, check_length, check_shape};
use super::element::Element;
use super::parameters::Parameters;
use super::trainer::{Direction, RoutedRows, Trainer};
use crate::{Error, Options};

/// Weights `W [E, N, K]` on a board, which multiply the segments of an input `X [M, K]`.
///
/// Expert `e` has the rows from `offsets[e]` up to `offsets[e + 1]`, which may be none. So the
/// `E + 1` offsets start at 0, never fall, and end at `M`. Any others are refused.
pub struct SegmentedGemm<T> {
    pub(super) trainer: Trainer,
    parameters: Parameters<1>,
    shape: [usize; 3],
    pub(super) routes: View,
    /// These two hold `X` or `dX`, and `Y` or `dY`.
    input: View,
    output: View,
    pub(super) forward: ProgramId,
    weight_gradient: ProgramId,
    input_gradient: ProgramId,
    sgd_step: ProgramId,
    element: PhantomData<T>,
}

impl<T: Element> SegmentedGemm<T> {
    /// Starts a board with these weights, and with room for inputs of `max_rows` rows.
    pub fn new(options: &Options, weights: Stack<'_, T>, max_rows: usize) -> Result<Self, Error> {
        let shape @ [experts, outputs, inputs] = check_shape(weights.shape)?;
        check_length("W", weights.values, &weights.shape)?;
        let mut builder = Builder::default();
        let parameters = Parameters::declare(&mut builder, T::TYPE, [("weights", shape)]);
        let [stack] = parameters.weights;
        let routes = builder.host_value("routes", Choice::WORDS);
        let input = builder.host_value("input", inputs);
        let output = builder.host_value("output", outputs);
        let segments = Segments { routes, first: 0, experts };

        builder.begin_phase(&[routes, input]);
        builder.expert_linear_into(output, segments, &Input::new(input), stack);
        let forward = builder.end_phase(&[output]);

        builder.begin_phase(&[routes, input, output]);
        builder.expert_weight_gradient_into(parameters.gradients[0], segments, output, input);
        let weight_gradient = builder.end_phase(&[]);

        builder.begin_phase(&[routes, output]);
        builder.expert_input_gradient_into(input, Epilogue::STORE, segments, output, stack);
        let input_gradient = builder.end_phase(&[input]);

        let sgd_step = parameters.sgd_phase(&mut builder);
        let mut trainer = Trainer::start(options, &builder.finish_phases(), T::TYPE, max_rows)?;
        trainer.write_weight(stack, weights.values)?;
        Ok(Self {
            trainer,
            parameters,
            shape: weights.shape,
            routes,
            input,
            output,
            forward,
            weight_gradient,
            input_gradient,
            sgd_step,
            element: PhantomData,
        })
    }

    /// `Y [M, N]`, in which each segment of `x` is multiplied by its expert's matrix, transposed.
    pub fn forward(&mut self, x: &[T], offsets: &[usize]) -> Result<Vec<T>, Error> {
        let routed = self.write_segments(x, offsets)?;
        self.trainer.write(self.input, x);
        self.trainer.run(self.forward, Direction::Forward, routed)?;
        Ok(self.trainer.read(self.forward, self.output, routed.rows))
    }

    /// The gradients of `X` and of `W`, given `dY [M, N]`. That of `W` replaces any earlier one.
    pub fn backward(
        &mut self,
        x: &[T],
        offsets: &[usize],
        dy: &[T],
        wanted: Wanted,
    ) -> Result<Gradients<T>, Error> {
        let routed = self.write_segments(x, offsets)?;
        check_length("dY", dy, &[routed.rows, self.shape[1]])?;
        let trainer = &mut self.trainer;
        trainer.write(self.output, dy);
        if wanted.weights {
            trainer.write(self.input, x);
            self.parameters.compute_gradients(trainer, self.weight_gradient, routed)?;
        }
        if wanted.input {
            trainer.run(self.input_gradient, Direction::Backward, routed)?;
        }
        let input =
            wanted.input.then(|| trainer.read(self.input_gradient, self.input, routed.rows));
        Ok(Gradients { input, router_logits: None })
    }

    /// A copy of `dW [E, N, K]` from the last backward pass that wanted it: zeros for an expert
    /// that had no rows.
    pub fn weight_gradient(&mut self) -> Result<Vec<f32>, Error> {
        self.parameters.check_gradients()?;
        self.trainer.read_weight(self.parameters.gradients[0])
    }

    /// One SGD step, `W -= learning_rate * dW`, on the board.
    pub fn sgd_step(&mut self, learning_rate: f32) -> Result<(), Error> {
        self.parameters.sgd_step(&mut self.trainer, self.sgd_step, learning_rate)
    }

    /// Renamed to [`sgd_step`](Self::sgd_step).
    #[deprecated(note = "renamed to `sgd_step`")]
    pub fn descend(&mut self, learning_rate: f32) -> Result<(), Error> {
        self.sgd_step(learning_rate)
    }

    /// A copy of `W`.
    pub fn weights(&mut self) -> Result<Vec<T>, Error> {
        self.trainer.read_weight(self.parameters.weights[0])
    }

    /// Replaces `W`, for an optimiser of the caller's own.
    pub fn set_weights(&mut self, weights: &[T]) -> Result<(), Error> {
        check_length("W", weights, &self.shape)?;
        self.trainer.write_weight(self.parameters.weights[0], weights)
    }

    /// Routes each row to the expert of its segment.
    fn write_segments(&self, x: &[T], offsets: &[usize]) -> Result<RoutedRows, Error> {
        let [experts, _, inputs] = self.shape;
        let rows = x.len() / inputs;
        check_length("X", x, &[rows, inputs])?;
        check_offsets(offsets, experts, rows)?;
        self.trainer.check_rows(rows)?;
        let segment = |expert: usize| offsets[expert]..offsets[expert + 1];
        let choices = (0..experts).flat_map(|expert| {
            segment(expert).map(move |row| Choice {
                expert: expert as u32,
                weight: 1.0,
                slot: row as u32,
            })
        });
        self.trainer.write::<f32>(self.routes, bytemuck::cast_slice(&Vec::from_iter(choices)));
        let experts = (0..experts).filter(|&expert| !segment(expert).is_empty()).collect();
        Ok(RoutedRows { rows, experts })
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
