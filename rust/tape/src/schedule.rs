//! Putting instructions into groups, each of which becomes one kernel.
//!
//! An elementwise instruction joins an earlier elementwise group of as many elements, if nothing that it
//! depends on comes between. Within a group, two accesses that may overlap, one of them a write, are the same
//! access. So each position is independent of the others, and the group can run a block of positions at a
//! time.

use std::collections::HashMap;
use std::ops::Range;

use crate::access::{Access, overlap};
use crate::simplify::Numbered;
use crate::tape::{Instruction, Role, Tape};

/// A group of long arrays takes no unrelated work past this many instructions, so that its blocks stay in
/// cache.
const CROWDED: usize = 32;
const SHORT: usize = 16;

struct Touch {
    group: usize,
    bytes: Range<usize>,
    /// Set where another instruction with this very access may share the group.
    access: Option<Access>,
}

/// What an instruction touches: the buffer, whether it writes, the bytes, and the access as in [`Touch`].
type Touched = (usize, bool, Range<usize>, Option<Access>);

fn touched(instruction: &Instruction) -> Vec<Touched> {
    if let Instruction::Call { reads, writes, .. } = instruction {
        let both =
            reads.iter().map(|&buffer| (buffer, false)).chain(writes.iter().map(|&buffer| (buffer, true)));
        return both.map(|(buffer, writes)| (buffer, writes, 0..usize::MAX, None)).collect();
    }
    let inputs = instruction.inputs().into_iter().map(|view| (Access::of(view), false));
    let accesses: Vec<_> = inputs.chain(instruction.out().map(|view| (Access::of(view), true))).collect();
    let fuses = fusible(instruction).is_some();
    accesses
        .into_iter()
        .map(|(access, writes)| (access.buffer, writes, access.bytes(), fuses.then_some(access)))
        .collect()
}

/// The number of elements of an elementwise instruction whose positions are independent.
pub(crate) fn fusible(instruction: &Instruction) -> Option<usize> {
    let Instruction::Map { out, .. } = instruction else { return None };
    let out = Access::of(out);
    let mut inputs = instruction.inputs().into_iter().map(Access::of);
    (!out.may_repeat() && inputs.all(|input| input == out || !input.may_overlap(&out))).then(|| out.count())
}

pub(crate) fn schedule(tape: &Tape, instructions: Vec<Numbered>) -> Vec<Vec<Numbered>> {
    let mut groups: Vec<Vec<Numbered>> = Vec::new();
    // The elements of each group that others may join, and the last such group of each size.
    let mut counts: Vec<Option<usize>> = Vec::new();
    let mut latest: HashMap<usize, usize> = HashMap::new();
    // For each buffer, its reads and its writes.
    let mut history: Vec<[Vec<Touch>; 2]> = tape.buffers.iter().map(|_| Default::default()).collect();
    // The first group that anything may join, and the first that an effect may.
    let (mut open, mut open_to_effects) = (0, 0);
    for (number, instruction) in instructions {
        let (count, touches) = (fusible(&instruction), touched(&instruction));
        let is_effect = instruction.writes().iter().any(|&buffer| tape.buffers[buffer].role == Role::Shared);
        let mut earliest = if is_effect { open_to_effects } else { open };
        let mut related = None;
        for (buffer, writes, bytes, access) in touches.iter().filter(|_| count.is_some()) {
            let earlier = history[*buffer][usize::from(!writes)..].iter().flatten();
            for touch in earlier.filter(|touch| overlap(&touch.bytes, bytes)) {
                let same = touch.access == *access;
                earliest = earliest.max(touch.group + usize::from(!same));
                related = related.max(same.then_some(touch.group));
            }
        }
        let roomy = |group: &usize| count <= Some(SHORT) || groups[*group].len() < CROWDED;
        let group = related
            .filter(|&group| group >= earliest && counts[group] == count)
            .or_else(|| latest.get(&count?).copied().filter(|group| *group >= earliest && roomy(group)))
            .unwrap_or(groups.len());
        if group == groups.len() {
            groups.push(Vec::new());
            counts.push(count);
            latest.extend(count.map(|count| (count, group)));
        }
        if instruction.can_fail() {
            open_to_effects = groups.len();
        }
        if instruction.is_barrier() {
            open = groups.len();
        }
        for (buffer, writes, bytes, access) in touches {
            history[buffer][usize::from(writes)].push(Touch { group, bytes, access });
        }
        groups[group].push((number, instruction));
    }
    groups
}
