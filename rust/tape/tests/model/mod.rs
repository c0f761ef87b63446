//! Tapes made from bytes, and a comparison of their plans with plain loops. The fuzzer uses this too.

mod interpreter;
mod tapes;

use pulp::Arch;
use rlrs_tape::{DType, Instruction, Plan, Role, Step, Tape, View};

use interpreter::{Bytes, Memory, call, interpret};
pub use tapes::{Choices, Writer, spoil};

const GUARD: usize = 64;

/// A tape, with the dtype and the first contents of each buffer.
#[derive(Clone, Debug, Default)]
pub struct Case {
    pub tape: Tape,
    pub dtypes: Vec<DType>,
    pub memory: Memory,
}

/// Aligned memory between two stretches that nothing may change.
struct Guarded {
    words: Vec<u64>,
    len: usize,
    pattern: u8,
}

impl Guarded {
    fn new(bytes: &[u8], pattern: u8) -> Self {
        let words = vec![u64::from_ne_bytes([pattern; 8]); 2 * GUARD + bytes.len().div_ceil(8)];
        let mut guarded = Self { words, len: bytes.len(), pattern };
        guarded.bytes().copy_from_slice(bytes);
        guarded
    }

    fn whole(&mut self) -> &mut [u8] {
        // SAFETY: the same memory, as bytes.
        unsafe { std::slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), 8 * self.words.len()) }
    }

    fn bytes(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.whole()[8 * GUARD..][..len]
    }

    fn checked(mut self) -> Bytes {
        let Self { len, pattern, .. } = self;
        let (before, rest) = self.whole().split_at(8 * GUARD);
        assert!(before.iter().chain(&rest[len..]).all(|&byte| byte == pattern), "a write went outside");
        rest[..len].to_vec()
    }
}

/// The owner's memory after a whole run, and the instruction that failed.
fn run(plan: &mut Plan, case: &Case, threads: usize, pattern: u8) -> (Memory, Option<usize>) {
    let mut memory: Vec<_> = case.memory.iter().map(|bytes| Guarded::new(bytes, pattern)).collect();
    let mut failed = None;
    for (number, step) in plan.steps().to_vec().into_iter().enumerate() {
        if let Step::Call { instruction } = step {
            let Instruction::Call { function, reads, writes, pure } = &case.tape.instructions[instruction]
            else {
                panic!("step {number} is not a call")
            };
            let mut plain: Memory = memory.iter_mut().map(|each| each.bytes().to_vec()).collect();
            let reads: Vec<_> = reads.iter().map(|&buffer| plan.homes()[buffer]).collect();
            call(case, &mut plain, *function, &reads, writes, *pure);
            memory.iter_mut().zip(plain).for_each(|(each, bytes)| each.bytes().copy_from_slice(&bytes));
            continue;
        }
        let addresses: Vec<_> = memory.iter_mut().map(|each| each.bytes().as_mut_ptr()).collect();
        // SAFETY: each buffer has aligned memory of its own, of its size.
        if let Err(failure) = unsafe { plan.run(number, |buffer| addresses[buffer], threads, false) } {
            failed = Some(failure.instruction);
            break;
        }
    }
    (memory.into_iter().map(Guarded::checked).collect(), failed)
}

fn whole(case: &Case, buffer: usize) -> View {
    let dtype = case.dtypes[buffer];
    View { buffer, dtype, offset: 0, shape: vec![case.memory[buffer].len() / dtype.size()], strides: vec![1] }
}

/// Runs the plan once for each number of `threads`. Returns whether it had work for more than one,
/// or None if the results depend on rounding and cannot be compared.
pub fn compare(case: &Case, threads: &[usize]) -> Option<bool> {
    let mut wanted = case.memory.clone();
    let failure = interpret(case, &mut wanted)?;
    let mut is_large = false;
    let unfinished = match failure.map(|number| &case.tape.instructions[number]) {
        Some(Instruction::Gather { out, .. }) => Some(out.buffer),
        _ => None,
    };
    for arch in [Arch::Scalar, Arch::new()].into_iter().chain(narrower()) {
        let mut plan = Plan::for_arch(&case.tape, arch).expect("the tape is valid");
        is_large |= (0..plan.steps().len()).any(|step| plan.is_large(step));
        for &threads in threads {
            let (got, failed) = run(&mut plan, case, threads, 0xa5);
            assert_eq!(failed, failure, "{arch:?}, {threads} threads: {:#?}", case.tape);
            for (buffer, each) in
                case.tape.buffers.iter().enumerate().filter(|&(buffer, _)| Some(buffer) != unfinished)
            {
                if each.role == Role::Shared || (each.role == Role::Result && failed.is_none()) {
                    let [got, wanted] =
                        [&got, &wanted].map(|memory| interpreter::read(memory, &whole(case, buffer)));
                    if let Some(place) = (0..got.len()).find(|&place| !got[place].is(wanted[place])) {
                        let (got, wanted, tape) = (got[place], wanted[place], &case.tape);
                        panic!(
                            "{arch:?} × {threads}: {buffer}[{place}] is {got:?}, not {wanted:?}: {tape:?}"
                        );
                    }
                }
            }
        }
    }
    Some(is_large)
}

/// The vector instructions of older machines, where this one has newer.
fn narrower() -> Option<Arch> {
    #[cfg(target_arch = "x86_64")]
    if let Arch::V4(_) = Arch::new() {
        return pulp::x86::V3::try_new().map(Arch::V3);
    }
    None
}

/// Plans any tape, and runs it if it is accepted. Returns whether it was.
pub fn survive(case: &Case) -> bool {
    let Ok(mut plan) = Plan::new(&case.tape) else { return false };
    // With strides of zero, or with no elements, a valid view can take hours.
    let is_quick = |view: &View| view.shape.iter().map(|&size| size.max(1)).product::<usize>() < 1 << 18;
    if case.tape.clone().instructions.iter_mut().flat_map(tapes::views).all(|view| is_quick(view)) {
        let mut again = Plan::new(&case.tape).expect("it was accepted before");
        assert!(run(&mut plan, case, 1, 0) == run(&mut again, case, 1, 0xa5), "a read went outside");
    }
    true
}
