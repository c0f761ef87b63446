//! Threads that share one kernel's work at a time.
//!
//! Kernels last tens of microseconds, which is what waking a thread costs. So the helpers spin for the length
//! of a run. Parts are claimed and not assigned: a helper that is late, or has no core, holds nobody up.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};

use rayon::{ThreadPool, ThreadPoolBuilder};

/// Does one part of a kernel, given the part's number and the thread's.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Default)]
pub(crate) struct Team {
    size: usize,
    /// Points to a `Job` while `unclaimed` or `unfinished` is not zero.
    job: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    dismissed: AtomicBool,
}

fn spin_until(mut done: impl FnMut() -> bool) {
    for tries in 1usize.. {
        if done() {
            return;
        }
        if tries % 1024 == 0 { std::thread::yield_now() } else { std::hint::spin_loop() }
    }
}

impl Team {
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns when `job` has been called once for each of `parts`.
    pub fn share(&self, parts: usize, job: Job) {
        if self.size == 1 || parts == 1 {
            return (0..parts).for_each(|part| job(part, 0));
        }
        self.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.unfinished.store(parts, Relaxed);
        self.unclaimed.store(parts, Release);
        self.work(0);
        spin_until(|| self.unfinished.load(Acquire) == 0);
    }

    fn work(&self, thread: usize) {
        while let left @ 1.. = self.unclaimed.load(Relaxed) {
            if self.unclaimed.compare_exchange(left, left - 1, Acquire, Relaxed).is_ok() {
                // SAFETY: a part is claimed and unfinished, so `share` has not returned.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                job(left - 1, thread);
                self.unfinished.fetch_sub(1, Release);
            }
        }
    }
}

/// The sleeping helpers of one plan, and the process in which they exist.
#[derive(Default)]
pub(crate) struct Helpers(Option<(u32, ThreadPool)>);

impl Helpers {
    /// A forked child has none of its parent's threads, and must not touch their locks.
    fn forget_inherited(&mut self) {
        std::mem::forget(self.0.take_if(|(process, _)| *process != std::process::id()));
    }

    /// Runs `action` on this thread, with a team of `threads`; or of one, if no thread can be started.
    pub fn with_team<T>(&mut self, threads: usize, action: impl FnOnce(&Team) -> T) -> T {
        if threads > 1 {
            self.forget_inherited();
            if self.0.as_ref().is_none_or(|(_, pool)| pool.current_num_threads() != threads - 1) {
                let pool = ThreadPoolBuilder::new().num_threads(threads - 1).build();
                self.0 = pool.ok().map(|pool| (std::process::id(), pool));
            }
        }
        let Some((_, pool)) = self.0.as_ref().filter(|_| threads > 1) else {
            return action(&Team { size: 1, ..Team::default() });
        };
        let team = std::sync::Arc::new(Team { size: threads, ..Team::default() });
        for thread in 1..threads {
            let team = team.clone();
            pool.spawn(move || {
                spin_until(|| {
                    team.work(thread);
                    team.dismissed.load(Relaxed)
                })
            });
        }
        let result = action(&team);
        team.dismissed.store(true, Relaxed);
        result
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.forget_inherited();
    }
}
