//! Requests through the library's public interface: logit processors, scoring, and concurrency.

mod concurrent;
mod examples;
mod forced;
mod processors;
mod scoring;

use std::path::Path;

use forebay::{
    Error, ExecutionResidency, Finish, LogitsProcessor, Model, Options, ProcessorError, Request,
    RequestId, Sampling, Session, Token,
};

const VOCABULARY: usize = 101;

fn model(name: &str) -> Model {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models");
    Model::open(fixtures.join(name).join("model.safetensors")).unwrap()
}

fn resident() -> Options {
    crate::fixture::options().cores(1).context(256)
}

fn streamed() -> Options {
    resident().residency(ExecutionResidency::LayerwiseHost)
}

fn warm() -> Sampling {
    Sampling::default().temperature(1.0).seed(7)
}

/// It repeats, which gives n-gram speculation and the penalties something to do.
fn prompt(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|at| (seed * 31 + at % 7 * 13) % VOCABULARY as u32).collect()
}

fn request(seed: u32, max_tokens: usize) -> Request {
    Request::new(prompt(seed, 20)).stop_at(&[]).max_tokens(max_tokens)
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

/// A processor that only edits.
struct Edit<F>(F);

impl<F: FnMut(&mut [f32]) -> Result<(), ProcessorError> + Send> LogitsProcessor for Edit<F> {
    fn process(&mut self, logits: &mut [f32]) -> Result<(), ProcessorError> {
        self.0(logits)
    }
}

fn edit(edit: impl FnMut(&mut [f32]) -> Result<(), ProcessorError> + Send) -> impl LogitsProcessor {
    Edit(edit)
}

/// All that a request handed out.
#[derive(Debug, Default)]
struct Outcome {
    tokens: Vec<Token>,
    finish: Option<Finish>,
    error: Option<Error>,
}

impl Outcome {
    /// Takes what is ready, and returns whether the request has finished.
    fn take(&mut self, session: &mut Session, id: RequestId) -> bool {
        while let Some(token) = session.next_token(id).transpose() {
            match token {
                Ok(token) => self.tokens.push(token),
                Err(error) => self.error = Some(error),
            }
        }
        self.finish = session.finish(id).unwrap();
        self.finish.is_some()
    }
}

/// Runs the requests as many at a time as there is room for. Returns the number of steps too.
fn run(
    session: &mut Session,
    requests: impl IntoIterator<Item = Request>,
) -> (Vec<Outcome>, usize) {
    let mut waiting = requests.into_iter().peekable();
    let mut outcomes = Vec::new();
    let mut running = Vec::new();
    let mut steps = 0;
    while waiting.peek().is_some() || !running.is_empty() {
        while let Some(request) = waiting.next_if(|_| session.has_room()) {
            running.push((outcomes.len(), session.submit(request).unwrap()));
            outcomes.push(Outcome::default());
        }
        running.retain(|&(index, id)| {
            let is_finished = outcomes[index].take(session, id);
            is_finished.then(|| session.release(id).unwrap()).is_none()
        });
        steps += usize::from(!running.is_empty());
        session.step().unwrap();
        assert!(steps < 1000, "the requests make no progress");
    }
    (outcomes, steps)
}

fn run_one(session: &mut Session, request: Request) -> Outcome {
    run(session, [request]).0.remove(0)
}

/// The tokens of a request in a new session, with nothing cached, batched or drafted.
fn alone(model: &Model, request: Request) -> Vec<Token> {
    let outcome = run_one(&mut model.load(&resident()).unwrap(), request);
    assert!(outcome.error.is_none(), "{outcome:?}");
    outcome.tokens
}
