//! Chooses the lengths of a prompt at which its recurrent state is stored.
//!
//! A later prompt can resume only at one of them. Each ends a forward pass and takes a whole state
//! on the disk, so there are few, where prompts are likely to diverge.

use forebay_shared::weight::KV_BLOCK_POSITIONS as BLOCK;

/// Chat templates end a prompt with a few tokens that they write otherwise in the next turn.
const PROMPT_TAIL: usize = 16;
/// Computing fewer tokens costs less than a state does.
const MIN_GAIN: usize = BLOCK;

/// The end of the first message, which is the system prompt if there is one.
pub(super) fn after_first_message(prompt: &[u32], stop_tokens: &[u32]) -> Option<usize> {
    let found = prompt.iter().skip(MIN_GAIN).position(|token| stop_tokens.contains(token));
    found.map(|index| MIN_GAIN + index + 1)
}

/// In ascending order, for a prompt of `length` tokens. Prefill starts after `resumed` of them, and
/// an earlier prompt had the first `shared`.
pub(super) fn lengths(
    length: usize,
    resumed: usize,
    shared: usize,
    first_message: Option<usize>,
) -> Vec<usize> {
    let tail = length.saturating_sub(PROMPT_TAIL);
    let fork = (shared >= resumed + MIN_GAIN).then_some(shared);
    let mut lengths = Vec::from_iter([Some(tail), fork, first_message].into_iter().flatten());
    // Where the varying end of a new prompt starts is unknown. With distances that double, a prompt
    // that differs in its last n tokens computes at most 2n.
    if resumed < length / 2 {
        let distances = (1..).map(|doublings| PROMPT_TAIL << doublings);
        lengths.extend(distances.take_while(|&it| it <= length / 2).map(|it| length - it));
    }
    lengths.retain(|at| (MIN_GAIN..=tail).contains(at));
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_prompt_has_snapshots_at_doubling_distances_and_a_later_turn_only_at_its_end() {
        assert_eq!(lengths(600, 0, 0, Some(100)), [100, 344, 472, 536, 568, 584]);
        assert_eq!(lengths(700, 584, 600, Some(100)), [100, 684]);
        assert_eq!(lengths(700, 472, 520, None), [520, 684]);
        assert!(lengths(40, 0, 0, None).is_empty());
    }
}
