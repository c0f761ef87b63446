//! A tape made ready to run: its kernels in order, and the memory of its temporaries.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use pulp::Arch;

use crate::fold::fold;
use crate::kernels::{Context, Kernel, Line, Memory, lines};
use crate::schedule::schedule;
use crate::simplify::{Numbered, simplify};
use crate::tape::{Instruction, Role, Tape};
use crate::team::Helpers;
use crate::validate::{Invalid, validate};

/// What the owner of a plan does, one after the other, to replay the tape.
#[derive(Clone, Debug)]
pub enum Step {
    /// Call [`Plan::run`] with the number of this step. It needs these buffers from the owner.
    Run { kernels: Range<usize>, buffers: Vec<usize> },
    /// Make the call that has this place in the tape.
    Call { instruction: usize },
}

/// A check did not hold, or an index was out of range. Every effect before it has happened, and none after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Its place in the tape.
    pub instruction: usize,
}

pub struct Plan {
    steps: Vec<Step>,
    /// Each kernel, with the place in the tape of its first instruction.
    kernels: Vec<(usize, Kernel)>,
    homes: Vec<usize>,
    addresses: Vec<*mut u8>,
    arena: Vec<Line>,
    /// Each thread's.
    scratch: Vec<Vec<Line>>,
    scratch_lines: usize,
    arch: Arch,
    helpers: Helpers,
    times: Vec<Duration>,
}

// SAFETY: the addresses are those of its own arena, or are only used in `run`, whose caller vouches for them.
unsafe impl Send for Plan {}
// SAFETY: nothing uses the addresses through a shared reference.
unsafe impl Sync for Plan {}

impl Plan {
    pub fn new(tape: &Tape) -> Result<Self, Invalid> {
        Self::for_arch(tape, Arch::new())
    }

    /// With these vector instructions, rather than the best that the machine has.
    pub fn for_arch(tape: &Tape, arch: Arch) -> Result<Self, Invalid> {
        validate(tape)?;
        let (instructions, homes) = simplify(tape);
        let groups = schedule(tape, fold(tape, instructions));

        let mut owners: Vec<bool> =
            tape.buffers.iter().map(|buffer| buffer.role != Role::Temporary).collect();
        let mut last_use = vec![0; tape.buffers.len()];
        for (place, group) in groups.iter().enumerate() {
            for (_, instruction) in group {
                for buffer in instruction.reads().into_iter().chain(instruction.writes()) {
                    last_use[buffer] = place;
                    owners[buffer] |= matches!(instruction, Instruction::Call { .. });
                }
            }
        }

        let (mut steps, mut kernels, mut used) = (Vec::new(), Vec::new(), Vec::new());
        for (place, group) in groups.iter().enumerate() {
            let (number, first): &Numbered = &group[0];
            if let Instruction::Call { .. } = first {
                steps.push(Step::Call { instruction: *number });
                continue;
            }
            let outlives =
                |buffer: usize| tape.buffers[buffer].role != Role::Temporary || last_use[buffer] > place;
            let (kernel, touched) = Kernel::new(group, outlives);
            if !matches!(steps.last(), Some(Step::Run { .. })) {
                steps.push(Step::Run { kernels: kernels.len()..kernels.len(), buffers: Vec::new() });
            }
            if let Some(Step::Run { kernels, buffers }) = steps.last_mut() {
                kernels.end += 1;
                buffers.extend(touched.iter().filter(|&&buffer| owners[buffer]));
            }
            kernels.push((*number, kernel));
            used.push(touched.into_iter().filter(|&buffer| !owners[buffer]).collect());
        }
        for step in &mut steps {
            if let Step::Run { buffers, .. } = step {
                buffers.sort_unstable();
                buffers.dedup();
            }
        }

        let (places, size) = pack(tape, &used);
        let mut arena = lines(size).ok_or(Invalid::Memory(size.saturating_mul(size_of::<Line>())))?;
        let start = arena.as_mut_ptr();
        Ok(Self {
            steps,
            homes,
            addresses: places.iter().map(|&line| start.wrapping_add(line).cast()).collect(),
            arena,
            scratch: Vec::new(),
            scratch_lines: kernels.iter().map(|(_, kernel)| kernel.scratch_lines()).max().unwrap_or(0),
            arch,
            helpers: Helpers::default(),
            times: vec![Duration::ZERO; kernels.len()],
            kernels,
        })
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// For each buffer, the one in which a call finds its contents: its own, unless it repeated another.
    pub fn homes(&self) -> &[usize] {
        &self.homes
    }

    pub fn arena_bytes(&self) -> usize {
        size_of_val(&self.arena[..])
    }

    /// Each kernel's kind and first instruction, and the time that it took in the timed runs.
    pub fn times(&self) -> impl Iterator<Item = (&'static str, usize, Duration)> {
        self.kernels.iter().zip(&self.times).map(|((first, kernel), &time)| (kernel.kind(), *first, time))
    }

    /// Whether `step` has a kernel that is worth sharing between threads.
    pub fn is_large(&self, step: usize) -> bool {
        matches!(&self.steps[step], Step::Run { kernels, .. }
            if self.kernels[kernels.clone()].iter().any(|(_, kernel)| kernel.is_large()))
    }

    /// Runs the kernels of `step`. The results do not depend on the number of `threads`.
    ///
    /// # Safety
    /// For each buffer of the step, `address` must give memory of the buffer's size, aligned for each of its
    /// views, and writable if the tape writes it. What is written must overlap no other buffer.
    pub unsafe fn run(
        &mut self,
        step: usize,
        address: impl Fn(usize) -> *mut u8,
        threads: usize,
        timed: bool,
    ) -> Result<(), Failure> {
        let Step::Run { kernels, buffers } = &self.steps[step] else { return Ok(()) };
        for &buffer in buffers {
            self.addresses[buffer] = address(buffer);
        }
        let threads = if threads > 1 && self.is_large(step) { threads } else { 1 };
        if self.scratch.len() < threads {
            self.scratch.resize(threads, vec![Line::default(); self.scratch_lines]);
        }
        let scratch: Vec<_> = self.scratch.iter_mut().map(|lines| lines.as_mut_ptr().cast()).collect();
        self.helpers.with_team(threads, |team| {
            let context =
                Context { memory: Memory(&self.addresses), scratch: Memory(&scratch), arch: self.arch, team };
            let mut clock = timed.then(Instant::now);
            for place in kernels.clone() {
                let (instruction, kernel) = &self.kernels[place];
                // SAFETY: the tape is valid, the arena is ours, and the caller vouches for the rest.
                if !unsafe { kernel.run(&context) } {
                    return Err(Failure { instruction: *instruction });
                }
                if let Some(before) = &mut clock {
                    let now = Instant::now();
                    self.times[place] += now - std::mem::replace(before, now);
                }
            }
            Ok(())
        })
    }
}

/// The line of the arena at which each buffer starts, and the arena's size. `used` has each kernel's buffers.
/// A buffer takes the place of the last one of its size to have died, which is the likeliest to be in cache.
fn pack(tape: &Tape, used: &[Vec<usize>]) -> (Vec<usize>, usize) {
    // The spare line keeps arrays of 4 KiB multiples from meeting in the same cache sets.
    let size = |buffer: usize| tape.buffers[buffer].bytes.div_ceil(size_of::<Line>()) + 1;
    let mut last = vec![0; tape.buffers.len()];
    for (kernel, buffers) in used.iter().enumerate() {
        buffers.iter().for_each(|&buffer| last[buffer] = kernel);
    }
    let mut places = vec![None; tape.buffers.len()];
    let (mut free, mut end) = (HashMap::<usize, Vec<usize>>::new(), 0usize);
    for (kernel, buffers) in used.iter().enumerate() {
        for &buffer in buffers {
            places[buffer].get_or_insert_with(|| {
                free.entry(size(buffer)).or_default().pop().unwrap_or_else(|| {
                    let start = end;
                    end = end.saturating_add(size(buffer));
                    start
                })
            });
        }
        for &buffer in buffers.iter().filter(|&&buffer| last[buffer] == kernel) {
            free.entry(size(buffer)).or_default().extend(places[buffer]);
        }
    }
    (places.into_iter().map(|place| place.unwrap_or(0)).collect(), end)
}
