//! A skyline packing, built from the bottom up, with an undo trail for backtracking.
//!
//! Time is cut into sections: the moments at which a set of blocks is live that no other moment's
//! set contains. Two blocks meet exactly if they share a section.

use std::ops::Range;

use super::block::Block;
use super::effort;

/// The floor of a section whose blocks are all placed. To its neighbours it is a wall.
pub(super) const FINISHED: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub sections: Range<usize>,
    pub bytes: u64,
    /// The lowest offset that is still open to it. Once it is placed, its offset.
    pub lowest: u64,
    is_placed: bool,
}

/// What a section's unplaced items add up to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Section {
    /// The lowest offset that is open to any of them.
    pub floor: u64,
    /// How many of them could lie on the floor.
    pub candidates: u32,
    pub waiting_bytes: u64,
}

impl Section {
    /// What may still be left empty, unless the waiting items no longer fit.
    pub fn slack(&self, capacity: u64) -> Option<u64> {
        capacity.checked_sub(self.floor.checked_add(self.waiting_bytes)?)
    }
}

/// What a change overwrote.
enum Undo {
    Place(usize),
    Lowest(usize, u64),
    Section(usize, Section),
}

pub(super) struct Skyline {
    pub items: Vec<Item>,
    pub sections: Vec<Section>,
    /// The sections that have changed since this list was last taken.
    pub changed: Vec<usize>,
    /// For each section, the items that cross it.
    residents: Vec<Vec<usize>>,
    /// For each item, the others that it meets.
    neighbours: Vec<Vec<usize>>,
    trail: Vec<Undo>,
}

impl Skyline {
    pub fn new(blocks: &[Block]) -> Self {
        let mut events: Vec<_> = blocks
            .iter()
            .flat_map(|it| [(it.live_range.start, true), (it.live_range.end, false)])
            .collect();
        events.sort_unstable();
        let last_starts = events.windows(2).filter(|pair| pair[0].1 && !pair[1].1);
        let moments: Vec<_> = last_starts.map(|pair| pair[0].0).collect();
        let section_at = |time| moments.partition_point(|&moment| moment < time);

        let mut items = Vec::new();
        let mut residents = vec![Vec::new(); moments.len()];
        for (index, Block { live_range, bytes }) in blocks.iter().enumerate() {
            let sections = section_at(live_range.start)..section_at(live_range.end);
            residents[sections.clone()].iter_mut().for_each(|list| list.push(index));
            items.push(Item { sections, bytes: *bytes, lowest: 0, is_placed: false });
        }
        let neighbours_of = |(index, item): (usize, &Item)| {
            let mut others = residents[item.sections.clone()].concat();
            others.sort_unstable();
            others.dedup();
            others.into_iter().filter(|&other| other != index).collect()
        };
        let neighbours = items.iter().enumerate().map(neighbours_of).collect();
        let mut skyline = Self {
            items,
            sections: Vec::new(),
            changed: Vec::new(),
            residents,
            neighbours,
            trail: Vec::new(),
        };
        skyline.sections = (0..moments.len()).map(|section| skyline.summarize(section)).collect();
        skyline
    }

    /// The floors on the left and on the right of some sections.
    pub fn walls(&self, sections: &Range<usize>) -> [u64; 2] {
        [sections.start.wrapping_sub(1), sections.end]
            .map(|index| self.sections.get(index).map_or(FINISHED, |section| section.floor))
    }

    /// The items that could lie on a section's floor.
    pub fn candidates(&self, section: usize) -> impl Iterator<Item = usize> {
        let floor = self.sections[section].floor;
        self.waiting(&self.residents[section]).filter(move |&it| self.items[it].lowest == floor)
    }

    /// Puts an item as low as it can go. Returns the sections that this may have changed.
    pub fn place(&mut self, index: usize) -> Range<usize> {
        let item = &mut self.items[index];
        let top = item.lowest + item.bytes;
        let sections = item.sections.clone();
        item.is_placed = true;
        self.trail.push(Undo::Place(index));
        self.lift(self.waiting(&self.neighbours[index]).collect(), top, sections)
    }

    /// Decides that nothing lies on a section's floor. Returns the sections that this may have
    /// changed, or `None` if a gap there could not help.
    pub fn leave_gap(&mut self, section: usize) -> Option<Range<usize>> {
        // In a packing where nothing can sink, the section's lowest item is then one that was
        // higher already, or else rests on an item that lies beside the section.
        let floor = self.sections[section].floor;
        let waiting = self.waiting(&self.residents[section]).map(|it| self.items[it].lowest);
        let supports = (self.candidates(section))
            .flat_map(|candidate| self.waiting(&self.neighbours[candidate]))
            .map(|support| &self.items[support])
            .filter(|support| !support.sections.contains(&section))
            .map(|support| support.lowest + support.bytes);
        let height = waiting.chain(supports).filter(|&height| height > floor).min()?;
        Some(self.lift(self.candidates(section).collect(), height, section..section + 1))
    }

    /// Brings `changed` up to date. The error is a section that no longer fits.
    pub fn settle(&mut self, changed: Range<usize>, capacity: u64) -> Result<(), usize> {
        for index in changed {
            let section = self.summarize(index);
            if section != self.sections[index] {
                let old = std::mem::replace(&mut self.sections[index], section);
                self.trail.push(Undo::Section(index, old));
                self.changed.push(index);
            }
            if section.floor != FINISHED && section.slack(capacity).is_none() {
                return Err(index);
            }
        }
        Ok(())
    }

    /// Names the present state, for [`rewind`](Self::rewind). The empty packing is 0.
    pub fn savepoint(&self) -> usize {
        self.trail.len()
    }

    pub fn rewind(&mut self, savepoint: usize) {
        for undo in self.trail.drain(savepoint..).rev() {
            match undo {
                Undo::Place(item) => self.items[item].is_placed = false,
                Undo::Lowest(item, lowest) => self.items[item].lowest = lowest,
                Undo::Section(index, section) => {
                    self.sections[index] = section;
                    self.changed.push(index);
                }
            }
        }
    }

    fn lift(&mut self, items: Vec<usize>, height: u64, mut changed: Range<usize>) -> Range<usize> {
        for index in items {
            let Item { sections, lowest, .. } = &mut self.items[index];
            if *lowest < height {
                self.trail.push(Undo::Lowest(index, std::mem::replace(lowest, height)));
                changed = changed.start.min(sections.start)..changed.end.max(sections.end);
            }
        }
        changed
    }

    fn summarize(&self, index: usize) -> Section {
        let mut section = Section { floor: FINISHED, candidates: 0, waiting_bytes: 0 };
        for item in self.waiting(&self.residents[index]).map(|item| &self.items[item]) {
            if item.lowest < section.floor {
                section.floor = item.lowest;
                section.candidates = 0;
            }
            section.candidates += u32::from(item.lowest == section.floor);
            section.waiting_bytes += item.bytes;
        }
        section
    }

    fn waiting(&self, items: &[usize]) -> impl Iterator<Item = usize> {
        effort::count(items.len());
        items.iter().copied().filter(|&item| !self.items[item].is_placed)
    }
}
