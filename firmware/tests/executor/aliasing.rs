//! Whatever the host names, the firmware never holds bytes for writing that it also holds otherwise.

use forebay_shared::device::{Event, Failure};
use forebay_shared::program::{
    Choice, Combine, Convolve, Dispatch, Epilogue, Norm, PageId, PageSetId, Segments, WeightId,
};
use forebay_shared::weight::ActivationFormat;

use crate::bench::{Bench, ROWS, STEP, WIDTH, view};

/// A step must succeed, and after `change` the same step must fail with `failure`.
#[track_caller]
fn assert_refused_after(bench: &Bench, change: impl Fn(), failure: Failure) {
    let answers = bench.serve(|turn| {
        if turn == 2 {
            change();
        }
        [bench.load, STEP, STEP].get(turn).copied()
    });
    assert!(matches!(answers[..2], [Event::Loaded, Event::StepDone(_)]), "{answers:?}");
    assert_eq!(answers[2], Event::Failed(failure));
}

#[test]
fn an_output_that_was_moved_onto_an_input_after_the_load_is_refused() {
    let bench =
        Bench::new(Combine { input: view(0), out: view(1), merge: Epilogue::ADD, scale: 1.0 });
    assert_refused_after(&bench, || bench.place_buffer(1, 0), Failure::BadBuffer);
}

#[test]
fn a_written_page_whose_frame_overlaps_a_held_one_is_refused() {
    let bench = Bench::new(Convolve { values: view(0), taps: WeightId(0), state: PageSetId(0) });
    let taps_bytes = u64::from(8 * WIDTH);
    bench.place_page(0, 0);
    bench.place_page(1, taps_bytes);
    let overlap = || bench.place_page(1, taps_bytes - 64);
    assert_refused_after(&bench, overlap, Failure::BadFrame(PageId(1)));
}

#[test]
fn a_frame_may_lie_above_the_buffers_of_a_step_and_not_among_them() {
    let op = Convolve { values: view(1), taps: WeightId(0), state: PageSetId(0) };
    // The operation has reached its own buffer by then, and the step's result comes after it.
    for (place, failure) in [(1, Failure::BadFrame(PageId(0))), (2, Failure::BadBuffer)] {
        let bench = Bench::new(op);
        bench.place_page(1, 0);
        bench.place_page_among_buffers(0, 4);
        assert_refused_after(&bench, || bench.place_page_among_buffers(0, place), failure);
    }
}

#[test]
fn two_rows_with_the_same_choice_slot_are_refused() {
    let bench = Bench::new(Dispatch {
        input: view(0),
        segments: Segments { routes: view(1).columns(0, Choice::WORDS), first: 0, experts: 1 },
        out: view(2),
        format_code: ActivationFormat::F32 as u32,
        norm: Norm::layer(WeightId::NONE, WeightId::NONE, 0.0),
    });
    let choose = |row, slot| bench.write(1, row, Choice { expert: 0, weight: 1.0, slot });
    (0..ROWS).for_each(|row| choose(row, row));
    assert_refused_after(&bench, || choose(1, 0), Failure::BadSegments);
}
