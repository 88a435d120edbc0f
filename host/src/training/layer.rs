//! A whole layer of experts: routing, three segmented products, and their gradients.

use std::fmt;
use std::marker::PhantomData;

use forebay_shared::program::{
    Choice, Dispatch, Epilogue, ExpertGate, ExpertMatMul, ExpertMatMulTransposed, ExpertSet,
    ExpertWeightGradient, Function, GateGradient, Gating, MAX_CHOICES, Mix, Norm, Op, Route,
    RouteGradient, Routing, Scatter, Scoring, Segments, View, WeightId,
};
use forebay_shared::weight::WeightType;

use super::blueprint::{Blueprint, ProgramId, sizes};
use super::board::{Board, Parameters, Pass};
use super::{Element, Gradients, Stack, Wanted, check_length};
use crate::{Error, Options};

/// How each row's logits pick and weigh its experts. Ties go to the lower id, and no row is dropped.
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

    /// Cuts the experts into equal `groups`, and chooses among the `kept` whose two best scores have
    /// the largest sums.
    pub fn grouped(self, groups: u32, kept: u32) -> Self {
        Self { routing: Routing { groups, groups_kept: kept, ..self.routing }, ..self }
    }

    /// Adds a number to each expert's score for the choice, but not for the weights.
    pub fn choice_bias(self, bias: &[f32]) -> Self {
        Self { choice_bias: Some(bias.to_vec()), ..self }
    }

    fn check(&self, experts: u32) -> Result<(), Error> {
        let (choices, Routing { groups, groups_kept, .. }) = (self.choices, self.routing);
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
    board: Board,
    parameters: Parameters<3>,
    shapes: [[usize; 3]; 3],
    buffers: Buffers,
    programs: Programs,
    /// The rows and the experts of a forward pass, until a backward pass has used up what it left.
    saved: Option<(usize, ExpertSet)>,
    element: PhantomData<T>,
}

/// Those that the host reads or writes.
struct Buffers {
    input: View,
    logits: View,
    routes: View,
    /// `Y`, then `dY`, then `dX`.
    result: View,
    logit_gradient: View,
}

struct Programs {
    route: ProgramId,
    forward: ProgramId,
    /// What both kinds of gradient need.
    backward: ProgramId,
    weight_gradients: ProgramId,
    input_gradients: ProgramId,
}

impl<T: Element> ExpertLayer<T> {
    /// Starts a board with room for inputs of `max_rows` rows. The weights are gate `[E, I, H]`, up
    /// `[E, I, H]` and down `[E, H, I]`, for inputs that are `H` wide.
    pub fn new(
        options: &Options,
        router: &Router,
        weights: [Stack<'_, T>; 3],
        max_rows: usize,
    ) -> Result<Self, Error> {
        let [experts, inner, width] = weights[0].shape;
        let shapes = [[experts, inner, width], [experts, inner, width], [experts, width, inner]];
        for ((name, stack), shape) in NAMES.iter().zip(weights).zip(shapes) {
            if stack.shape != shape {
                return Err(Error::usage(format!(
                    "{name} has the shape {:?}, and should have {shape:?}",
                    stack.shape
                )));
            }
            check_length(name, stack.values, &shape)?;
        }
        let [rising, falling] = [sizes(shapes[0])?, sizes(shapes[2])?];
        router.check(rising[0])?;

        let mut plan = Blueprint::new(options, max_rows)?;
        let bias =
            router.choice_bias.as_ref().map(|_| plan.stack(WeightType::F32, [1, 1, rising[0]]));
        let parameters = Parameters::new(&mut plan, T::TYPE, [rising, rising, falling]);
        let (buffers, programs) =
            write_programs(&mut plan, router, bias, &parameters, T::TYPE, rising);
        let mut board = Board::start(&plan, T::TYPE)?;
        if let Some((stack, values)) = bias.zip(router.choice_bias.as_ref()) {
            board.write_stack(stack, values)?;
        }
        let mut layer = Self {
            board,
            parameters,
            shapes,
            buffers,
            programs,
            saved: None,
            element: PhantomData,
        };
        layer.set_weights(weights.map(|stack| stack.values)).map(|()| layer)
    }

    /// The output `[M, H]` for an input `[M, H]` and its router logits `[M, E]`.
    pub fn forward(&mut self, x: &[T], router_logits: &[f32]) -> Result<Vec<T>, Error> {
        let ([experts, _, width], board) = (self.shapes[0], &mut self.board);
        let rows = x.len() / width;
        check_length("the input", x, &[rows, width])?;
        check_length("the router's logits", router_logits, &[rows, experts])?;
        board.check_rows(rows)?;
        board.write(self.buffers.input, x);
        board.write(self.buffers.logits, router_logits);
        board.run(self.programs.route, Pass::Forward, rows, ExpertSet::default())?;

        // Only the chosen experts are paged in.
        let routes = board.read::<f32>(self.buffers.routes, rows);
        let chosen =
            bytemuck::cast_slice(&routes).iter().map(|choice: &Choice| choice.expert as usize);
        let chosen = chosen.filter(|&expert| expert < experts).collect();
        board.run(self.programs.forward, Pass::Forward, rows, chosen)?;
        self.saved = Some((rows, chosen));
        Ok(board.read(self.buffers.result, rows))
    }

    /// The gradients of the last forward pass, given that of its output. Each forward pass serves one
    /// backward pass. The weights' gradients replace any earlier ones.
    pub fn backward(&mut self, dy: &[T], wanted: Wanted) -> Result<Gradients<T>, Error> {
        let (rows, chosen) = self.saved.ok_or_else(|| {
            Error::usage(
                "no forward pass with these weights waits for a backward pass\nrun one first",
            )
        })?;
        check_length("the output's gradient", dy, &[rows, self.shapes[0][2]])?;
        self.saved = None;
        let Self { board, buffers, programs, parameters, .. } = self;
        board.write(buffers.result, dy);
        board.run(programs.backward, Pass::Backward, rows, chosen)?;
        if wanted.weights {
            board.run(programs.weight_gradients, Pass::Backward, rows, chosen)?;
            if rows == 0 {
                parameters.gradients.iter().try_for_each(|&stack| board.clear_stack(stack))?;
            }
            parameters.has_gradients = true;
        }
        if wanted.input {
            board.run(programs.input_gradients, Pass::Backward, rows, chosen)?;
        }
        Ok(Gradients {
            input: wanted.input.then(|| board.read(buffers.result, rows)),
            router_logits: wanted.input.then(|| board.read(buffers.logit_gradient, rows)),
        })
    }

    /// Copies of the gradients of gate, up and down, from the last backward pass that wanted them:
    /// zeros for an expert that no row chose.
    pub fn weight_gradients(&mut self) -> Result<[Vec<f32>; 3], Error> {
        self.parameters.check_gradients()?;
        let [gate, up, down] = self.parameters.gradients.map(|stack| self.board.read_stack(stack));
        Ok([gate?, up?, down?])
    }

    /// Takes `rate` times its gradient from every weight, on the board.
    pub fn sgd_step(&mut self, learning_rate: f32) -> Result<(), Error> {
        self.saved = None;
        self.parameters.sgd_step(&mut self.board, learning_rate)
    }

    /// Copies of gate, up and down.
    pub fn weights(&mut self) -> Result<[Vec<T>; 3], Error> {
        let [gate, up, down] = self.parameters.weights.map(|stack| self.board.read_stack(stack));
        Ok([gate?, up?, down?])
    }

    /// Replaces gate, up and down, for an optimiser of the caller's own.
    pub fn set_weights(&mut self, weights: [&[T]; 3]) -> Result<(), Error> {
        (0..3).try_for_each(|at| check_length(NAMES[at], weights[at], &self.shapes[at]))?;
        self.saved = None;
        (0..3).try_for_each(|at| self.board.write_stack(self.parameters.weights[at], weights[at]))
    }
}

const NAMES: [&str; 3] = ["gate", "up", "down"];

fn write_programs(
    plan: &mut Blueprint<'_>,
    router: &Router,
    choice_bias: Option<WeightId>,
    parameters: &Parameters<3>,
    ty: WeightType,
    [experts, inner, width]: [u32; 3],
) -> (Buffers, Programs) {
    let (choices, routing) = (router.choices as u32, router.routing);
    let [input, result, logits, logit_gradient, routes] =
        [width, width, experts, experts, choices * Choice::WORDS].map(|width| plan.buffer(width));
    let [gate, up, hidden, parts, copies] =
        [inner, inner, inner, width, width].map(|width| plan.slots(choices, width));
    let [packed, packed_hidden] = [width, inner].map(|width| plan.packed(choices, ty, width));
    let (segments, format_code) =
        (Segments { routes, first: 0, experts }, ty.activation_format() as u32);
    let ([w_gate, w_up, w_down], [d_gate, d_up, d_down]) =
        (parameters.weights, parameters.gradients);

    let product = |packed, stack, out| Op::from(ExpertMatMul { segments, packed, stack, out });
    let back = |input, stack, out, accumulate| {
        Op::from(ExpertMatMulTransposed { segments, input, stack, out, accumulate })
    };
    let outer = |gradient, input, stack| {
        Op::from(ExpertWeightGradient { segments, gradient, input, stack })
    };
    let mix =
        |parts| Op::from(Mix { routes, parts, out: result, merge: Epilogue::STORE, scale: 1.0 });
    let (choice_bias, gating) =
        (choice_bias.unwrap_or(WeightId::NONE), Gating::plain(Function::SILU));

    let route = [Route { logits, choice_bias, routing, out: routes }.into()];
    let forward = [
        Dispatch { segments, input, norm: Norm::NONE, format_code, out: packed }.into(),
        product(packed, w_gate, gate),
        product(packed, w_up, up),
        ExpertGate { segments, gate, up, gating, format_code, out: packed_hidden }.into(),
        product(packed_hidden, w_down, parts),
        mix(parts),
    ];
    let backward = [
        Scatter { routes, input: result, weighted: 0, out: copies }.into(),
        back(copies, w_down, hidden, 0),
        GateGradient { routes, gate, up, gradient: hidden }.into(),
    ];
    let weight_gradients = [
        outer(copies, hidden, d_down),
        Scatter { routes, input, weighted: 1, out: copies }.into(),
        outer(gate, copies, d_gate),
        outer(up, copies, d_up),
    ];
    let input_gradients = [
        RouteGradient { logits, routing, routes, parts, gradient: result, out: logit_gradient }
            .into(),
        back(gate, w_gate, copies, 0),
        back(up, w_up, copies, 1),
        mix(copies),
    ];
    let programs = Programs {
        route: plan.program(&[logits], &route, &[routes]),
        forward: plan.program(&[input], &forward, &[result]),
        backward: plan.program(&[result], &backward, &[]),
        weight_gradients: plan.program(&[], &weight_gradients, &[]),
        input_gradients: plan.program(&[], &input_gradients, &[result, logit_gradient]),
    };
    (Buffers { input, logits, routes, result, logit_gradient }, programs)
}

impl<T> fmt::Debug for ExpertLayer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExpertLayer").field("shapes", &self.shapes).finish_non_exhaustive()
    }
}
