//! OpenAI's Responses API, `/v1/responses`, without its state: a request holds its whole conversation.
//! Its errors have the form of [`openai`](super::openai)'s.

mod input;
mod request;
mod response;
mod tools;

use super::completion::Route;

pub(super) static ROUTES: [Route; 2] = [
    Route { path: "/v1/responses", parse: request::parse, json_trees: 2 },
    Route { path: "/v1/responses/input_tokens", parse: request::parse_count, json_trees: 2 },
];
