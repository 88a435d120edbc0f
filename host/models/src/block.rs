//! Blocks, of which a layer is a list, and the residual connection that most of them are.
//!
//! A [`Sublayer`] is a function of the hidden state: a token mixer such as attention, or an FFN.
//! [`Residual::around`] makes it a [`Block`]. A family with a new mixer implements `Sublayer` in
//! its own file. One with other wiring, such as hyper-connections, implements [`Connection`].

use forebay_planner::graph::{Builder, Epilogue, Input, Norm, View};
use forebay_shared::program::Segments;

use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::projection::Projection;

/// The blocks that run one after another on the tensors of one layer index.
pub(crate) type Layer = Vec<Box<dyn Block>>;

/// Something that updates the residual streams.
pub(crate) trait Block {
    /// Whether a position's result depends on earlier ones, through a KV cache or recurrent state.
    /// After the last block that says so, only the rows that want logits are computed.
    fn mixes_positions(&self) -> bool;

    /// Adds its operations to the graph. `next_layer` is there to be [prefetched](Self::prefetch).
    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError>;

    /// Predicts from the previous layer's `streams` which weights it will need, and asks for them.
    fn prefetch(&mut self, _cx: &mut Context, _streams: &[View]) -> Result<(), ModelError> {
        Ok(())
    }
}

/// A function from the hidden size to the hidden size.
pub(crate) trait Sublayer {
    /// As [`Block::mixes_positions`].
    fn mixes_positions(&self) -> bool;

    /// Adds all its operations that read `input` to the graph.
    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError>;
}

/// Two sublayers in parallel, `a(x) + b(x)`: the attention and FFN of GPT-J, Falcon or Command R.
impl<A: Sublayer, B: Sublayer> Sublayer for (A, B) {
    fn mixes_positions(&self) -> bool {
        self.0.mixes_positions() || self.1.mixes_positions()
    }

    fn build(&self, cx: &mut Context, input: &mut Input) -> Result<Output, ModelError> {
        let mut sum = self.0.build(cx, input)?;
        sum.terms.extend(self.1.build(cx, input)?.terms);
        Ok(sum)
    }
}

/// A sublayer's result, as a sum that is not computed yet, so that the last operation of each term
/// can add to the residual stream in its epilogue.
pub(crate) struct Output {
    terms: Vec<Term>,
}

/// One term of an [`Output`].
pub(crate) enum Term {
    Values(View),
    Projected {
        values: View,
        projection: Projection,
    },
    /// The results of a row's experts, each times its routing weight.
    Weighted {
        routes: Segments,
        results: View,
    },
}

impl From<Term> for Output {
    fn from(term: Term) -> Self {
        Self { terms: vec![term] }
    }
}

impl Output {
    pub fn projected(values: View, projection: Projection) -> Self {
        Term::Projected { values, projection }.into()
    }

    pub fn push(&mut self, term: Term) {
        self.terms.push(term);
    }

    /// `stream += scale * self`.
    pub fn add_to(self, graph: &mut Builder, stream: View, scale: f32) {
        for term in self.terms {
            term.combine(graph, stream, Epilogue::ADD, scale);
        }
    }

    /// The sum as a value of its own, in the shape of `stream`.
    pub fn compute(mut self, graph: &mut Builder, stream: View) -> View {
        let sum = match self.terms.remove(0) {
            Term::Projected { values, projection } => {
                projection.apply(graph, &mut Input::new(values))
            }
            Term::Values(values) => values,
            term => {
                let sum = graph.copy("sum", stream);
                term.combine(graph, sum, Epilogue::STORE, 1.0);
                sum
            }
        };
        self.add_to(graph, sum, 1.0);
        sum
    }
}

impl Term {
    fn combine(self, graph: &mut Builder, out: View, epilogue: Epilogue, scale: f32) {
        match self {
            Self::Values(values) => graph.combine(out, epilogue, values, scale),
            Self::Projected { values, projection } => {
                projection.apply_into(graph, &mut Input::new(values), out, epilogue, scale);
            }
            Self::Weighted { routes, results } => {
                graph.mix_into(out, epilogue, routes, results, scale);
            }
        }
    }
}

/// A residual connection: `x += scale * post_norm(f(pre_norm(x)))`.
#[derive(Clone, Copy)]
pub(crate) struct Residual {
    /// Which of the model's residual streams is `x`.
    pub stream: usize,
    pub norm: NormSpec,
    /// The name of the norm before the sublayer, if there is one.
    pub pre_norm: Option<&'static str>,
    /// The name of the norm after it.
    pub post_norm: Option<&'static str>,
    pub scale: f32,
}

impl Residual {
    /// The block that has `sublayer` as `f`.
    pub fn around(self, sublayer: impl Sublayer + 'static) -> Box<dyn Block> {
        connect(ResidualConnection::from(self), sublayer)
    }

    pub fn declare_pre_norm(&self, cx: &mut Context) -> Result<Norm, ModelError> {
        self.pre_norm.map_or(Ok(Norm::NONE), |name| cx.norm(self.norm, name, cx.hidden_size))
    }

    /// `x += scale * post_norm(output)`.
    pub fn add(
        &self,
        cx: &mut Context,
        streams: &[View],
        output: Output,
    ) -> Result<(), ModelError> {
        let stream = streams[self.stream];
        let Some(post_norm) = self.post_norm else {
            output.add_to(&mut cx.graph, stream, self.scale);
            return Ok(());
        };
        let result = output.compute(&mut cx.graph, stream);
        let norm = cx.norm(self.norm, post_norm, result.width)?;
        cx.graph.normalize(result, norm);
        cx.graph.combine(stream, Epilogue::ADD, result, self.scale);
        Ok(())
    }
}

/// How a sublayer reads the residual streams, and writes its result back.
pub(crate) trait Connection {
    /// The sublayer's input. An MoE's prefetch asks a layer early too, so weights are declared only
    /// the first time.
    fn read(&mut self, cx: &mut Context, streams: &[View]) -> Result<Input, ModelError>;

    /// Updates the streams with the result for the latest input.
    fn write(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        output: Output,
    ) -> Result<(), ModelError>;
}

/// A [`Residual`], with its pre-norm once that is declared.
pub(crate) struct ResidualConnection {
    residual: Residual,
    pre_norm: Option<Norm>,
}

impl From<Residual> for ResidualConnection {
    fn from(residual: Residual) -> Self {
        Self { residual, pre_norm: None }
    }
}

impl Connection for ResidualConnection {
    fn read(&mut self, cx: &mut Context, streams: &[View]) -> Result<Input, ModelError> {
        let norm = self.pre_norm.map_or_else(|| self.residual.declare_pre_norm(cx), Ok)?;
        self.pre_norm = Some(norm);
        Ok(Input::normalized(streams[self.residual.stream], norm))
    }

    fn write(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        output: Output,
    ) -> Result<(), ModelError> {
        self.residual.add(cx, streams, output)
    }
}

/// The block that has `sublayer` inside `connection`.
pub(crate) fn connect(
    connection: impl Connection + 'static,
    sublayer: impl Sublayer + 'static,
) -> Box<dyn Block> {
    Box::new(ConnectedBlock { connection, sublayer })
}

struct ConnectedBlock<C, S> {
    connection: C,
    sublayer: S,
}

impl<C: Connection, S: Sublayer> Block for ConnectedBlock<C, S> {
    fn mixes_positions(&self) -> bool {
        self.sublayer.mixes_positions()
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let mut input = self.connection.read(cx, streams)?;
        let output = self.sublayer.build(cx, &mut input)?;
        self.connection.write(cx, streams, output)
    }
}
