//! A window pool must give the bits of a KV cache that keeps every block.

use forebay_planner::graph::PageSetKind;

use super::*;

/// Several times what a sequence keeps of the fixtures' window of 20.
const LENGTH: u32 = 420;

/// The logits after each token, with a page for every block. The operations keep their windows.
fn with_every_block(model: &Model, tokens: &[u32]) -> Vec<Vec<u32>> {
    let mut model = model.clone();
    for set in model.graph.page_sets.iter_mut().filter(|set| set.kind.sliding_window().is_some()) {
        set.kind = PageSetKind::KvCache { sliding_window: None };
    }
    alone(&model, tokens)
}

#[test]
fn chunks_of_any_length_give_the_bits_of_a_whole_cache() {
    let texts = [tokens(LENGTH, 1), tokens(LENGTH, 2)];
    // The pool spills in the first, and experts borrow its free pages in the second.
    for (name, hbm) in [("gemma3", 128 * KIB), ("gpt-oss", 448 * KIB)] {
        let model = fixture(name);
        let expected = texts.each_ref().map(|text| with_every_block(&model, text));
        for hbm in [None, Some(hbm)] {
            let mut engine = start_in(std::slice::from_ref(&model), hbm, no_fault);
            let longest = engine.planned().chunk as usize / 2;
            // A sequence has 4 pages, and a step also reads the window before its own rows.
            assert!(hbm.is_some() || 19 + longest > 4 * 32, "no step of {longest} reuses a page");
            for chunk in [longest, longest.min(33)] {
                let mut end = 0;
                for (a, b) in texts[0].chunks(chunk).zip(texts[1].chunks(chunk)) {
                    let batch = [BatchEntry::new(FIRST, a, 1), BatchEntry::new(SECOND, b, 1)];
                    engine.step(&batch).unwrap();
                    end += a.len();
                    let is_same = |row: usize| result(&engine, row) == expected[row][end - 1];
                    assert!((0..2).all(is_same), "{name} in {hbm:?}, chunks of {chunk}, at {end}");
                }
                assert_eq!(engine.window_blocks(FIRST), Some((10..14).collect()));
                assert_eq!([FIRST, SECOND].map(|it| engine.roll_back(it, 0)), [0, 0]);
            }
            assert!(hbm.is_none() || name != "gemma3" || engine.totals().disk.spilled_bytes > 0);
        }
    }
}

#[test]
fn a_sequence_rolls_back_and_is_copied_as_far_as_its_window_is_held() {
    let model = fixture("gemma3");
    let text = tokens(LENGTH, 1);
    let expected = with_every_block(&model, &text);
    let mut engine = start(&[model], true, no_fault);
    for length in 1..=400 {
        decode(&mut engine, FIRST, &text[length - 1..length]).unwrap();
        let earlier = length.saturating_sub(64);
        assert_eq!(engine.rollback_length(FIRST, earlier), earlier);
    }
    // Blocks 9 to 12 are held, and the window at 307 starts with block 9.
    assert_eq!([306, 307].map(|length| engine.rollback_length(FIRST, length)), [0, 307]);
    engine.copy_prefix(FIRST, SECOND, 307).unwrap();
    assert_eq!(engine.roll_back(FIRST, 350), 350);
    for (sequence, length) in [(SECOND, 307), (FIRST, 350)] {
        assert!(decode(&mut engine, sequence, &text[length..]).unwrap() == expected[length..]);
    }
}

#[test]
fn a_sequence_that_was_saved_without_its_window_takes_no_step() {
    let mut engine = start(&[fixture("gemma3")], true, no_fault);
    engine.restore(FIRST, &tokens(100, 1), Some(&[0, 3, 99].into())).unwrap();
    assert!(matches!(decode(&mut engine, FIRST, &[1]), Err(EngineError::BadBatch(_))));
    assert_eq!(engine.roll_back(FIRST, 100), 32);
}
