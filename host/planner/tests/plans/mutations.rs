//! Mutation tests of the verifier: changes that make a sound plan unsafe, each with the error that
//! must catch it.

use bytemuck::Pod;
use forebay_shared::device::Table;
use forebay_shared::plan::{BLOCK_BYTES, Chip, Content, PagePlacement, Plan};
use forebay_shared::program::{
    Bank, BufferId, BufferRecord, CacheSync, Op, OpRecord, PageAccess, PageId, PageUse, Tables,
};
use forebay_shared::verify::VerifyError::{self, *};

use super::graphs::Rng;

pub struct Mutation {
    pub name: &'static str,
    /// Whether the firmware, which sees only its own tables, can tell too.
    pub shows_on_chip: bool,
    /// `None` if the plan has nothing that it could break.
    pub apply: fn(&mut Plan, &mut Rng) -> Option<()>,
    pub is_caught_by: fn(VerifyError) -> bool,
}

macro_rules! mutations {
    ($list:ident: $($shows_on_chip:literal, $name:ident => $error:pat,)*) => {
        pub const $list: &[Mutation] = &[$(Mutation {
            name: stringify!($name),
            shows_on_chip: $shows_on_chip,
            apply: $name,
            is_caught_by: |error| matches!(error, $error),
        }),*];
    };
}

mutations! {
    MUTATIONS:
    true, overlap_two_live_buffers => BuffersOverlap { .. },
    true, push_a_buffer_into_the_frames => BufferOutside { .. } | BuffersOverlap { .. },
    true, sink_a_buffer_into_scratch => BufferOutside { .. } | BuffersOverlap { .. },
    true, end_a_live_range_early => NotLive { .. } | Result { .. },
    true, narrow_a_buffer => VerifyError::Op { .. },
    true, take_scratch_away => Scratch { .. },
    true, add_a_core => Banks,
    true, forge_an_operation => VerifyError::Op { .. } | OutOfStep { .. },
    true, move_a_weight_off_the_page_table => PagesOutside { .. },
    true, overlap_the_page_tables_halves => Tables,
    false, give_two_pages_one_placement => PageHome { .. },
    false, place_a_page_past_its_memory => PageHome { .. },
    false, place_a_page_among_the_buffers => PageHome { .. },
    false, leave_state_unplaced => PageHome { .. },
    false, shorten_a_page => PageContent { .. },
    false, shrink_a_staging_ring_to_one_page => Window,
    false, let_two_layers_share_their_state => PageShared { .. },
    false, exceed_a_tier => Capacity,
    false, misreport_an_offset => Report { .. },
}

mutations! {
    TRAINING_MUTATIONS:
    true, overwrite_a_saved_value => BuffersOverlap { .. },
    false, drop_a_saved_value => NotSaved { .. },
    false, move_a_saved_value => NotSaved { .. },
    false, leave_a_value_unwritten => NotWritten { .. },
    false, let_a_host_input_die => HostBuffer { .. },
    false, end_an_output_before_its_phase => HostBuffer { .. },
    false, leave_a_host_input_dirty => HostBuffer { .. },
    false, write_to_the_checkpoint => ReadOnlyPage { .. },
    false, let_a_weight_and_its_gradient_share_pages => PageShared { .. },
    false, leave_state_unplaced => PageHome { .. },
    false, give_two_pages_one_placement => PageHome { .. },
    false, leave_no_room_to_write_back => Window,
}

fn records<T: Pod>(chip: &Chip, table: Table<T>) -> Vec<T> {
    (0..).map_while(|index| table.get(&chip.words[..], index)).collect()
}

/// Hands `change` a table's records, and writes them back.
fn edit<T: Pod>(
    chip: &mut Chip,
    table: Table<T>,
    change: impl FnOnce(&mut [T]) -> Option<()>,
) -> Option<()> {
    let mut records = records(chip, table);
    let words = table.words();
    change(&mut records)?;
    chip.words[words.start as usize..words.end as usize]
        .copy_from_slice(bytemuck::cast_slice(&records));
    Some(())
}

/// Changes any program's buffers, given their sizes and the generator.
fn edit_buffers(
    plan: &mut Plan,
    rng: &mut Rng,
    change: impl FnOnce(&mut [BufferRecord], &[u64], &mut Rng) -> Option<()>,
) -> Option<()> {
    let program = rng.below(plan.chips[0].plan.programs.len());
    let sizes: Vec<_> = plan.memory[program].buffers.iter().map(|buffer| buffer.bytes).collect();
    let table = plan.chips[0].plan.programs[program].buffers;
    edit(&mut plan.chips[0], table, |buffers| change(buffers, &sizes, rng))
}

/// What the first program's operations take.
fn page_uses(chip: &Chip) -> Vec<PageUse> {
    let program = chip.program(0);
    (0..)
        .map_while(|index| program.op(index))
        .flat_map(|op| op.check(&program).unwrap().pages)
        .collect()
}

fn pages_where(chip: &Chip, wanted: impl Fn(Content, PagePlacement) -> bool) -> Vec<usize> {
    let pages = &chip.pages.pages;
    (0..pages.len()).filter(|&page| wanted(pages[page].content, pages[page].home)).collect()
}

fn overlap_two_live_buffers(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    edit_buffers(plan, rng, |buffers, sizes, rng| {
        let moved = rng.below(buffers.len());
        let BufferRecord { first_op, last_op, .. } = buffers[moved];
        let meets = |&other: &usize| {
            buffers[other].first_op <= last_op && first_op <= buffers[other].last_op
        };
        let others =
            (0..buffers.len()).filter(|&other| other != moved && sizes[other] >= sizes[moved]);
        let other = rng.any(others.filter(meets))?;
        buffers[moved].bank = buffers[other].bank;
        buffers[moved].offset = buffers[other].offset + sizes[other] - sizes[moved];
        Some(())
    })
}

fn push_a_buffer_into_the_frames(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let banks = plan.chips[0].plan.banks;
    edit_buffers(plan, rng, |buffers, sizes, rng| {
        let moved = rng.below(buffers.len());
        buffers[moved].offset = banks[buffers[moved].bank.index()].frames - sizes[moved] + 64;
        Some(())
    })
}

fn sink_a_buffer_into_scratch(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let offset = plan.chips[0].plan.banks[0].buffers - 64;
    edit_buffers(plan, rng, |buffers, _, rng| {
        let moved = &mut buffers[rng.below(buffers.len())];
        (moved.bank, moved.offset) = (Bank::SRAM, offset);
        Some(())
    })
}

fn end_a_live_range_early(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let ops = plan.chips[0].plan.programs[0].ops.capacity();
    edit_buffers(plan, rng, |buffers, _, rng| {
        let ends_in_a_use =
            |buffer: &BufferRecord| (buffer.first_op + 1..ops).contains(&buffer.last_op);
        buffers[rng.any((0..buffers.len()).filter(|&it| ends_in_a_use(&buffers[it])))?].last_op -=
            1;
        Some(())
    })
}

fn narrow_a_buffer(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let program = plan.chips[0].program(0);
    let op = program.op(rng.below(program.header.ops.capacity() as usize) as u32)?;
    let view = rng.pick(&op.check(&program).unwrap().operands).view;
    let table = program.header.buffers;
    edit(&mut plan.chips[0], table, |buffers| {
        buffers[view.buffer.index()].row_bytes = 4 * (view.column + view.width - 1) / 64 * 64;
        Some(())
    })
}

fn take_scratch_away(plan: &mut Plan, _: &mut Rng) -> Option<()> {
    plan.chips[0].plan.scratch_bytes = 64;
    Some(())
}

fn add_a_core(plan: &mut Plan, _: &mut Rng) -> Option<()> {
    plan.chips[0].plan.cores += 1;
    Some(())
}

fn forge_an_operation(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let table = plan.chips[0].plan.programs[0].ops;
    edit(&mut plan.chips[0], table, |ops: &mut [OpRecord]| {
        bytemuck::bytes_of_mut(&mut ops[rng.below(ops.len())])[..4].fill(0xff);
        Some(())
    })
}

fn move_a_weight_off_the_page_table(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let used =
        rng.any(page_uses(chip).into_iter().filter(|used| matches!(used, PageUse::Weight(..))))?;
    let PageUse::Weight(id, _) = used else { return None };
    let first_page = PageId((chip.pages.pages.len() - used.pages().len() + 1) as u32);
    edit(chip, chip.plan.programs[0].weights, |weights| {
        weights[id.index()].first_page = first_page;
        Some(())
    })
}

fn overlap_the_page_tables_halves(plan: &mut Plan, _: &mut Rng) -> Option<()> {
    let plan = &mut plan.chips[0].plan;
    plan.page_returns =
        Table::new(plan.page_entries.words().end as u32 - 1, plan.page_returns.capacity());
    Some(())
}

fn give_two_pages_one_placement(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let placed = pages_where(chip, |_, placement| placement != PagePlacement::Source);
    let first = rng.any(placed.iter().copied())?;
    let second = rng.any(placed.into_iter().filter(|&page| page != first))?;
    chip.pages.pages[second].home = chip.pages.pages[first].home;
    Some(())
}

fn place_a_page_past_its_memory(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let page = rng.any(pages_where(chip, |_, placement| placement != PagePlacement::Source))?;
    let page = &mut chip.pages.pages[page];
    page.home = match page.home {
        PagePlacement::Device(bank, _) => {
            PagePlacement::Device(bank, chip.plan.banks[bank.index()].bytes)
        }
        PagePlacement::Host(_) => PagePlacement::Host(chip.pages.host_cache_bytes),
        _ => PagePlacement::Spill(chip.pages.spill_bytes),
    };
    Some(())
}

fn place_a_page_among_the_buffers(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let page = rng.any(pages_where(chip, |content, _| content != Content::Row))?;
    let last_block = (chip.plan.banks[0].frames - 1) / BLOCK_BYTES * BLOCK_BYTES;
    chip.pages.pages[page].home = PagePlacement::Device(Bank::SRAM, last_block);
    Some(())
}

fn leave_state_unplaced(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let page = rng.any(pages_where(chip, |content, _| content == Content::State))?;
    chip.pages.pages[page].home = PagePlacement::Source;
    Some(())
}

fn shorten_a_page(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let page = rng.any(page_uses(&plan.chips[0]).iter().flat_map(PageUse::pages))?;
    plan.chips[0].pages.pages[page as usize].bytes -= 1;
    Some(())
}

fn shrink_a_staging_ring_to_one_page(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let used = page_uses(&plan.chips[0]);
    let plan = &mut plan.chips[0].pages;
    let pages = used.iter().flat_map(|used| used.pages().map(move |page| (used, page as usize)));
    let (used, page) = rng.any(
        pages.filter(|&(_, page)| !matches!(plan.pages[page].home, PagePlacement::Device(..))),
    )?;
    let ring = match used {
        PageUse::Weight(..) => &mut plan.weight_window,
        PageUse::Experts(..) => &mut plan.expert_window,
        PageUse::Set(..) => &mut plan.demand_window,
    };
    let page = plan.pages[page];
    ring.bytes = page.span_bytes();
    Some(())
}

fn let_two_layers_share_their_state(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let pages = chip.pages.pages.clone();
    edit(chip, chip.plan.programs[0].page_sets, |sets| {
        let kind = |set: usize| {
            (pages[sets[set].first_page.index()].content, sets[set].page_bytes, sets[set].pages)
        };
        let first = rng.below(sets.len());
        let second =
            rng.any((0..sets.len()).filter(|&set| set != first && kind(set) == kind(first)))?;
        sets[second].first_page = sets[first].first_page;
        Some(())
    })
}

fn exceed_a_tier(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let residency = &mut plan.residency;
    let chip = &plan.chips[0];
    match rng.below(3) {
        0 => residency.sram_bytes = chip.plan.banks[0].bytes - 1,
        1 => residency.hbm_bytes = chip.plan.banks[1].bytes.checked_sub(1)?,
        _ => residency.host_bytes = chip.pages.host_cache_bytes.checked_sub(1)?,
    }
    Some(())
}

fn misreport_an_offset(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let program = rng.below(plan.memory.len());
    let buffers = &mut plan.memory[program].buffers;
    let buffer = rng.below(buffers.len());
    buffers[buffer].offset += 64;
    Some(())
}

/// Each operation, with its program's number and its own.
fn all_ops(chip: &Chip) -> Vec<(usize, usize, Op)> {
    let of_program = |program| Vec::from_iter(chip.program(program).ops());
    let numbered = |program| {
        of_program(program).into_iter().enumerate().map(move |(at, op)| (program, at, op))
    };
    (0..chip.plan.programs.len()).flat_map(numbered).collect()
}

fn syncs(chip: &Chip, to_host: u32) -> Vec<(usize, usize, CacheSync)> {
    let sync = |(program, at, op)| match op {
        Op::Share(sync) if sync.to_host == to_host => Some((program, at, sync)),
        _ => None,
    };
    all_ops(chip).into_iter().filter_map(sync).collect()
}

fn is_host_input(chip: &Chip, buffer: usize) -> bool {
    syncs(chip, 0).iter().any(|(.., sync)| sync.values.buffer.index() == buffer)
}

/// A phase, and a value that it hands on and the host does not write.
fn any_saved_value(chip: &Chip, rng: &mut Rng) -> Option<(usize, usize)> {
    let saved = chip.programs().enumerate().flat_map(|(phase, program)| {
        let buffers = program.buffers().enumerate().filter(|(_, buffer)| buffer.outlives_step());
        Vec::from_iter(buffers.map(|(id, _)| (phase, id)))
    });
    rng.any(saved.filter(|&(_, id)| !is_host_input(chip, id)))
}

fn edit_buffer(
    chip: &mut Chip,
    program: usize,
    id: usize,
    change: impl FnOnce(&mut BufferRecord),
) -> Option<()> {
    edit(chip, chip.plan.programs[program].buffers, |buffers| buffers.get_mut(id).map(change))
}

fn replace_op(chip: &mut Chip, program: usize, at: usize, op: Op) -> Option<()> {
    edit(chip, chip.plan.programs[program].ops, |ops| ops.get_mut(at).map(|it| *it = op.encode()))
}

fn last_op(chip: &Chip, program: usize) -> u32 {
    chip.plan.programs[program].ops.capacity() - 1
}

/// Puts a value that the next phase computes where the saved one lies.
fn overwrite_a_saved_value(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let (phase, id) = any_saved_value(chip, rng)?;
    edit(chip, chip.plan.programs[phase + 1].buffers, |buffers| {
        let saved = buffers[id];
        let meets = |other: &BufferRecord| {
            (1..=saved.row_bytes).contains(&other.row_bytes) && other.first_op <= saved.last_op
        };
        let other = rng.any((id + 1..buffers.len()).filter(|&other| meets(&buffers[other])))?;
        buffers[other].offset = saved.offset;
        Some(())
    })
}

fn drop_a_saved_value(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let (phase, id) = any_saved_value(chip, rng)?;
    let last_op = last_op(chip, phase);
    edit_buffer(chip, phase, id, |buffer| buffer.last_op = last_op)
}

/// The next phase looks for it in free memory, where it is sound but for its contents.
fn move_a_saved_value(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let (phase, id) = any_saved_value(chip, rng)?;
    let buffers = &plan.memory[phase + 1].buffers;
    let bank = chip.plan.banks[chip.program(phase).buffer(BufferId(id as u32))?.bank.index()];
    let is_free = |&start: &u64| {
        let end = start + buffers[id].bytes;
        end <= bank.frames
            && buffers.iter().all(|it| it.offset.max(start) >= end.min(it.offset + it.bytes))
    };
    let offset = rng.any(buffers.iter().map(|it| it.offset + it.bytes).filter(is_free))?;
    edit_buffer(chip, phase + 1, id, |buffer| buffer.offset = offset)
}

/// Replaces the operation that first writes a value with one that changes nothing.
fn leave_a_value_unwritten(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let writes_first = |(.., op): &(usize, usize, Op)| {
        matches!(op, Op::Route(_) | Op::Dispatch(_) | Op::ExpertMatMul(_))
    };
    let (program, at, _) = rng.any(all_ops(chip).into_iter().filter(writes_first))?;
    let (.., sync) = rng.any(syncs(chip, 0))?;
    replace_op(chip, program, at, sync.into())
}

/// In the last phase, after which only the host needs it.
fn let_a_host_input_die(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let (.., sync) = rng.any(syncs(chip, 0))?;
    let phase = chip.plan.programs.len() - 1;
    let last_op = last_op(chip, phase);
    edit_buffer(chip, phase, sync.values.buffer.index(), |buffer| buffer.last_op = last_op)
}

/// Swaps a phase's last two outputs, and ends the live range of the first with its sync.
fn end_an_output_before_its_phase(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let outputs = syncs(chip, 1);
    let pairs = outputs.windows(2).filter(|pair| pair[0].0 == pair[1].0);
    let [(program, at, first), (.., second)] = rng.any(pairs.map(|pair| [pair[0], pair[1]]))?;
    chip.program(program).buffer(second.values.buffer).filter(|it| !it.outlives_step())?;
    replace_op(chip, program, at, second.into())?;
    replace_op(chip, program, at + 1, first.into())?;
    edit_buffer(chip, program, second.values.buffer.index(), |buffer| buffer.last_op = at as u32)
}

fn leave_a_host_input_dirty(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let outputs = syncs(chip, 1).into_iter();
    let (program, at, sync) =
        rng.any(outputs.filter(|(.., sync)| is_host_input(chip, sync.values.buffer.index())))?;
    replace_op(chip, program, at, CacheSync { to_host: 0, ..sync }.into())
}

/// Some weight's pages that an operation writes.
fn any_written_weight(chip: &Chip, rng: &mut Rng) -> Option<PageUse> {
    let written = all_ops(chip).into_iter().flat_map(|(program, _, op)| {
        let uses = op.check(&chip.program(program)).unwrap().pages.into_iter();
        uses.filter(move |used| op.page_access(used) != PageAccess::Read)
    });
    rng.any(written)
}

/// A whole weight is read from a file, which would be sound if nothing wrote it.
fn write_to_the_checkpoint(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    for page in any_written_weight(chip, rng)?.pages() {
        let page = &mut chip.pages.pages[page as usize];
        matches!(page.home, PagePlacement::Device(..)).then_some(())?;
        page.content = Content::Weights { file: 0, offset: 0 };
    }
    Some(())
}

fn let_a_weight_and_its_gradient_share_pages(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let steps = all_ops(chip).into_iter().filter_map(|(.., op)| match op {
        Op::Descend(step) => Some(step),
        _ => None,
    });
    let step = rng.any(steps)?;
    edit(chip, chip.plan.programs[0].weights, |weights| {
        let weight = weights[step.stack.index()];
        let gradient = &mut weights[step.gradient.index()];
        (gradient.type_code == weight.type_code).then(|| gradient.first_page = weight.first_page)
    })
}

/// The SGD step holds a page of a weight and one of its gradient at once.
fn leave_no_room_to_write_back(plan: &mut Plan, rng: &mut Rng) -> Option<()> {
    let chip = &mut plan.chips[0];
    let page =
        rng.any(pages_where(chip, |_, placement| !matches!(placement, PagePlacement::Device(..))))?;
    chip.pages.demand_window.bytes = 2 * chip.pages.pages[page].span_bytes();
    Some(())
}
