//! A whole MoE layer: top-k routing, three grouped GEMMs with SwiGLU, and their backward pass.

use std::fmt;
use std::marker::PhantomData;

use forebay_planner::graph::{Builder, ExpertProjection, ExpertStacks, Input, Weight};
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{
    Choice, Epilogue, Function, Gating, MAX_CHOICES, Routing, Scoring, View, WeightId,
};
use forebay_shared::weight::WeightType;

use super::arrays::{Gradients, Stack, Wanted, check_length, check_shape};
use super::element::Element;
use super::parameters::Parameters;
use super::trainer::{Direction, RoutedRows, Trainer};
use crate::{Error, Options};

/// How each row's logits pick and weigh its experts. Ties go to the lower id, and no row is
/// dropped.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Router {
    choices: usize,
    routing: Routing,
    choice_bias: Option<Vec<f32>>,
}

impl Router {
    /// The `choices` best experts, weighed by a softmax over all of them.
    pub fn softmax(choices: usize) -> Self {
        Self { choices, routing: Routing::new(Scoring::SOFTMAX, false), choice_bias: None }
    }

    /// The `choices` best experts, each weighed by the sigmoid of its logit.
    pub fn sigmoid(choices: usize) -> Self {
        Self { routing: Routing::new(Scoring::SIGMOID, false), ..Self::softmax(choices) }
    }

    /// Divides the weights of a row by their sum.
    pub fn renormalized(self) -> Self {
        Self { routing: Routing { renormalize: 1, ..self.routing }, ..self }
    }

    /// Multiplies the weights, last of all.
    pub fn scaled(self, scale: f32) -> Self {
        Self { routing: Routing { scale, ..self.routing }, ..self }
    }

    /// Cuts the experts into equal `groups`, and chooses among the `kept` whose two best scores
    /// have the largest sums.
    pub fn grouped(self, groups: u32, kept: u32) -> Self {
        Self { routing: Routing { groups, groups_kept: kept, ..self.routing }, ..self }
    }

    /// Adds a number to each expert's score for the choice, but not for the weights.
    pub fn choice_bias(self, bias: &[f32]) -> Self {
        Self { choice_bias: Some(bias.to_vec()), ..self }
    }

    fn check(&self, experts: u32) -> Result<(), Error> {
        let choices = self.choices;
        let Routing { groups, groups_kept, .. } = self.routing;
        let is_even = groups > 0 && experts.is_multiple_of(groups) && groups_kept <= groups;
        let open = if is_even { experts / groups * groups_kept } else { 0 };
        if !(1..=MAX_CHOICES.min(open as usize)).contains(&choices) {
            return Err(Error::usage(format!(
                "a router cannot choose {choices} of {experts} experts from {groups_kept} of {groups} groups\ngive equal groups, and 1 to {MAX_CHOICES} choices that the kept ones can hold"
            )));
        }
        let check = |bias: &Vec<f32>| check_length("the choice bias", bias, &[experts as usize]);
        self.choice_bias.iter().try_for_each(check)
    }
}

/// Experts on a board, each of which computes `down(silu(gate(x)) * up(x))`.
///
/// A row's output is the sum over the experts that its router logits choose, by their weights.
pub struct ExpertLayer<T> {
    trainer: Trainer,
    parameters: Parameters<3>,
    shapes: [[usize; 3]; 3],
    values: HostValues,
    phases: Phases,
    /// The rows and the experts of a forward pass, until a backward pass has used up what it left.
    saved: Option<RoutedRows>,
    element: PhantomData<T>,
}

/// The values that the host reads or writes.
struct HostValues {
    input: View,
    logits: View,
    routes: View,
    /// `Y`, then `dY`, then `dX`.
    result: View,
    logit_gradient: View,
}

struct Phases {
    route: ProgramId,
    forward: ProgramId,
    /// What both kinds of gradient need.
    backward: ProgramId,
    weight_gradients: ProgramId,
    input_gradients: ProgramId,
    sgd_step: ProgramId,
}

impl<T: Element> ExpertLayer<T> {
    /// Starts a board with room for inputs of `max_rows` rows. The weights are gate `[E, I, H]`, up
    /// `[E, I, H]` and down `[E, H, I]`, for a hidden size of `H`.
    pub fn new(
        options: &Options,
        router: &Router,
        weights: [Stack<'_, T>; 3],
        max_rows: usize,
    ) -> Result<Self, Error> {
        let shape @ [experts, intermediate_size, hidden_size] = weights[0].shape;
        let shapes = [shape, shape, [experts, hidden_size, intermediate_size]];
        for ((name, stack), shape) in NAMES.iter().zip(weights).zip(shapes) {
            if stack.shape != shape {
                return Err(Error::usage(format!(
                    "{name} has the shape {:?}, and should have {shape:?}",
                    stack.shape
                )));
            }
            check_length(name, stack.values, &shape)?;
        }
        let up_shape = check_shape(shapes[0])?;
        let down_shape = check_shape(shapes[2])?;
        router.check(up_shape[0])?;

        let mut builder = Builder::default();
        let bias = router.choice_bias.as_ref().map(|_| {
            builder.weight(Weight::mutable("choice_bias", WeightType::F32, [1, 1, up_shape[0]]))
        });
        let stacks = [(NAMES[0], up_shape), (NAMES[1], up_shape), (NAMES[2], down_shape)];
        let parameters = Parameters::declare(&mut builder, T::TYPE, stacks);
        let (values, phases) = build_phases(&mut builder, router, bias, &parameters, up_shape);
        let mut trainer = Trainer::start(options, &builder.finish_phases(), T::TYPE, max_rows)?;
        if let Some((id, values)) = bias.zip(router.choice_bias.as_ref()) {
            trainer.write_weight(id, values)?;
        }
        let mut layer =
            Self { trainer, parameters, shapes, values, phases, saved: None, element: PhantomData };
        layer.set_weights(weights.map(|stack| stack.values)).map(|()| layer)
    }

    /// The output `[M, H]` for an input `[M, H]` and its router logits `[M, E]`.
    pub fn forward(&mut self, x: &[T], router_logits: &[f32]) -> Result<Vec<T>, Error> {
        let [experts, _, hidden_size] = self.shapes[0];
        let Self { trainer, values, phases, .. } = self;
        let rows = x.len() / hidden_size;
        check_length("the input", x, &[rows, hidden_size])?;
        check_length("the router's logits", router_logits, &[rows, experts])?;
        trainer.check_rows(rows)?;
        trainer.write(values.input, x);
        trainer.write(values.logits, router_logits);
        trainer.run(phases.route, Direction::Forward, RoutedRows::unrouted(rows))?;

        // Only the chosen experts are paged in.
        let routes = trainer.read::<f32>(phases.route, values.routes, rows);
        let chosen =
            bytemuck::cast_slice(&routes).iter().map(|choice: &Choice| choice.expert as usize);
        let routed =
            RoutedRows { rows, experts: chosen.filter(|&expert| expert < experts).collect() };
        trainer.run(phases.forward, Direction::Forward, routed)?;
        self.saved = Some(routed);
        Ok(trainer.read(phases.forward, values.result, rows))
    }

    /// The gradients of the last forward pass, given that of its output. Each forward pass serves
    /// one backward pass. The weights' gradients replace any earlier ones.
    pub fn backward(&mut self, dy: &[T], wanted: Wanted) -> Result<Gradients<T>, Error> {
        let routed = self.saved.ok_or_else(|| {
            Error::usage(
                "no forward pass with these weights waits for a backward pass\nrun one first",
            )
        })?;
        check_length("the output's gradient", dy, &[routed.rows, self.shapes[0][2]])?;
        self.saved = None;
        let Self { trainer, values, phases, parameters, .. } = self;
        trainer.write(values.result, dy);
        trainer.run(phases.backward, Direction::Backward, routed)?;
        if wanted.weights {
            parameters.compute_gradients(trainer, phases.weight_gradients, routed)?;
        }
        if !wanted.input {
            return Ok(Gradients { input: None, router_logits: None });
        }
        let phase = phases.input_gradients;
        trainer.run(phase, Direction::Backward, routed)?;
        Ok(Gradients {
            input: Some(trainer.read(phase, values.result, routed.rows)),
            router_logits: Some(trainer.read(phase, values.logit_gradient, routed.rows)),
        })
    }

    /// Copies of the gradients of gate, up and down, from the last backward pass that wanted them:
    /// zeros for an expert that no row chose.
    pub fn weight_gradients(&mut self) -> Result<[Vec<f32>; 3], Error> {
        self.parameters.check_gradients()?;
        let [gate, up, down] =
            self.parameters.gradients.map(|stack| self.trainer.read_weight(stack));
        Ok([gate?, up?, down?])
    }

    /// One SGD step on the board: subtracts `learning_rate` times its gradient from every weight.
    pub fn sgd_step(&mut self, learning_rate: f32) -> Result<(), Error> {
        self.saved = None;
        self.parameters.sgd_step(&mut self.trainer, self.phases.sgd_step, learning_rate)
    }

    /// Renamed to [`sgd_step`](Self::sgd_step).
    #[deprecated(note = "renamed to `sgd_step`")]
    pub fn descend(&mut self, learning_rate: f32) -> Result<(), Error> {
        self.sgd_step(learning_rate)
    }

    /// Copies of gate, up and down.
    pub fn weights(&mut self) -> Result<[Vec<T>; 3], Error> {
        let [gate, up, down] = self.parameters.weights.map(|stack| self.trainer.read_weight(stack));
        Ok([gate?, up?, down?])
    }

    /// Replaces gate, up and down, for an optimiser of the caller's own.
    pub fn set_weights(&mut self, weights: [&[T]; 3]) -> Result<(), Error> {
        (0..3).try_for_each(|at| check_length(NAMES[at], weights[at], &self.shapes[at]))?;
        self.saved = None;
        (0..3)
            .try_for_each(|at| self.trainer.write_weight(self.parameters.weights[at], weights[at]))
    }
}

const NAMES: [&str; 3] = ["gate", "up", "down"];

fn build_phases(
    builder: &mut Builder,
    router: &Router,
    choice_bias: Option<WeightId>,
    parameters: &Parameters<3>,
    [experts, intermediate_size, hidden_size]: [u32; 3],
) -> (HostValues, Phases) {
    let [w_gate, w_up, w_down] = parameters.weights;
    let [dw_gate, dw_up, dw_down] = parameters.gradients;
    let input = builder.host_value("input", hidden_size);
    let logits = builder.host_value("logits", experts);
    let result = builder.host_value("result", hidden_size);

    builder.begin_phase(&[logits]);
    let segments = builder.route(logits, router.choices as u32, router.routing, choice_bias);
    let route = builder.end_phase(&[segments.routes]);

    builder.begin_phase(&[input]);
    let [gate, up, down] = parameters.weights.map(|stack| ExpertProjection { stack, bias: None });
    let stacks = ExpertStacks { gate, up: Some(up), down, gating: Gating::plain(Function::SILU) };
    let saved = builder.expert_activations(segments, &Input::new(input), &stacks);
    builder.mix_into(result, Epilogue::STORE, segments, saved.out, 1.0);
    let forward = builder.end_phase(&[result]);

    builder.begin_phase(&[result]);
    let dy = builder.scatter("output_gradient", segments, result, false);
    let gated = builder.choice_slots("gated", segments, intermediate_size);
    builder.expert_input_gradient_into(gated, Epilogue::STORE, segments, dy, w_down);
    builder.gate_gradient(segments, saved, gated);
    let backward = builder.end_phase(&[]);

    builder.begin_phase(&[]);
    builder.expert_weight_gradient_into(dw_down, segments, dy, gated);
    let weighted_input = builder.scatter("weighted_input", segments, input, true);
    builder.expert_weight_gradient_into(dw_gate, segments, saved.gate, weighted_input);
    builder.expert_weight_gradient_into(dw_up, segments, saved.up, weighted_input);
    let weight_gradients = builder.end_phase(&[]);

    builder.begin_phase(&[]);
    let logit_gradient = builder.route_gradient(segments, logits, router.routing, saved, result);
    let dx = builder.choice_slots("input_gradient", segments, hidden_size);
    builder.expert_input_gradient_into(dx, Epilogue::STORE, segments, saved.gate, w_gate);
    builder.expert_input_gradient_into(dx, Epilogue::ADD, segments, saved.up, w_up);
    builder.mix_into(result, Epilogue::STORE, segments, dx, 1.0);
    let input_gradients = builder.end_phase(&[result, logit_gradient]);

    let sgd_step = parameters.sgd_phase(builder);
    (
        HostValues { input, logits, routes: segments.routes, result, logit_gradient },
        Phases { route, forward, backward, weight_gradients, input_gradients, sgd_step },
    )
}

impl<T> fmt::Debug for ExpertLayer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExpertLayer").field("shapes", &self.shapes).finish_non_exhaustive()
    }
}
