//! Dropping work that repeats earlier work, and work whose result nobody reads.

use std::collections::HashMap;

use crate::tape::{Instruction, Role, Tape};

/// An instruction, with its place in the tape.
pub(crate) type Numbered = (usize, Instruction);

/// The instructions that remain, and for each buffer the one that now holds its contents.
pub(crate) fn simplify(tape: &Tape) -> (Vec<Numbered>, Vec<usize>) {
    let (instructions, homes) = without_repeats(tape);
    (without_dead(tape, instructions), homes)
}

/// An instruction repeats another if it does the same to the same contents. If both write buffers that
/// nothing else ever writes, the first one's serve for both.
fn without_repeats(tape: &Tape) -> (Vec<Numbered>, Vec<usize>) {
    let buffers = &tape.buffers;
    let mut writers = vec![0; buffers.len()];
    for buffer in tape.instructions.iter().flat_map(Instruction::writes) {
        writers[buffer] += 1;
    }
    // The owner has tensors for the buffers that its calls touch, and maybe for no others.
    let mut called = vec![false; buffers.len()];
    for call in tape.instructions.iter().filter(|each| matches!(each, Instruction::Call { .. })) {
        call.reads().into_iter().chain(call.writes()).for_each(|buffer| called[buffer] = true);
    }
    let mut homes: Vec<usize> = (0..buffers.len()).collect();
    // For each buffer, one more than the number of the last instruction that wrote it.
    let mut versions = vec![0; buffers.len()];
    let mut barrier = 0;
    let mut seen: HashMap<_, Vec<usize>> = HashMap::new();
    let mut kept = Vec::new();
    for (number, instruction) in tape.instructions.iter().enumerate() {
        let mut instruction = instruction.clone();
        for buffer in instruction.buffers_mut() {
            *buffer = homes[*buffer];
        }
        let (reads, writes) = (instruction.reads(), instruction.writes());
        let alone = |buffer: &usize| {
            writers[*buffer] == 1 && buffers[*buffer].role != Role::Shared && !reads.contains(buffer)
        };
        if instruction.is_barrier() {
            barrier = number + 1;
        } else if writes.iter().all(alone) {
            let mut work = instruction.clone();
            work.buffers_mut().into_iter().for_each(|buffer| *buffer = 0);
            let version = |buffer: usize| match buffers[buffer].role {
                Role::Shared => versions[buffer].max(barrier),
                _ => versions[buffer],
            };
            let contents: Vec<_> = reads.iter().map(|&buffer| (buffer, version(buffer))).collect();
            let sizes: Vec<_> =
                writes.iter().map(|&buffer| (buffers[buffer].bytes, called[buffer])).collect();
            let mut is_first = false;
            let first = seen.entry((work, contents, sizes)).or_insert_with(|| {
                is_first = true;
                writes.clone()
            });
            if !is_first && writes.iter().all(|&buffer| buffers[buffer].role == Role::Temporary) {
                writes.iter().zip(first).for_each(|(&buffer, first)| homes[buffer] = *first);
                continue;
            }
        }
        for buffer in writes {
            versions[buffer] = number + 1;
        }
        kept.push((number, instruction));
    }
    (kept, homes)
}

fn without_dead(tape: &Tape, instructions: Vec<Numbered>) -> Vec<Numbered> {
    let mut wanted: Vec<bool> = tape.buffers.iter().map(|buffer| buffer.role != Role::Temporary).collect();
    let mut kept = Vec::new();
    for (number, instruction) in instructions.into_iter().rev() {
        if instruction.can_fail()
            || instruction.out().is_some_and(|out| wanted[out.buffer] && out.count() > 0)
        {
            let changed = if let Instruction::Call { writes, .. } = &instruction { &writes[..] } else { &[] };
            for buffer in instruction.reads().iter().chain(changed) {
                wanted[*buffer] = true;
            }
            kept.push((number, instruction));
        }
    }
    kept.reverse();
    kept
}
