//! Everything that differs between Linux and macOS: anonymous files, growth, locks and the boot id.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use system::{Locks, PWRITE_FILLS_FASTER, Share, collapse, grow, memory_file};

#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Shared,
    Exclusive,
    Released,
}

fn control(file: &File, command: libc::c_int, bytes: Range<u64>, lock: Lock) -> io::Result<libc::flock> {
    // SAFETY: all zeros is a valid `flock`.
    let mut request: libc::flock = unsafe { std::mem::zeroed() };
    request.l_type = match lock {
        Lock::Shared => libc::F_RDLCK,
        Lock::Exclusive => libc::F_WRLCK,
        Lock::Released => libc::F_UNLCK,
    } as _;
    request.l_whence = libc::SEEK_SET as _;
    request.l_start = bytes.start as _;
    request.l_len = (bytes.end - bytes.start) as _;
    // SAFETY: these commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(request),
    }
}

/// Sets the lock on one byte without waiting. False if somebody else's lock is in the way.
pub(crate) fn try_lock(file: &File, byte: u64, lock: Lock) -> io::Result<bool> {
    match control(file, system::SET_LOCK, byte..byte + 1, lock) {
        Ok(_) => Ok(true),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Whether somebody else locks this byte. In doubt they do: a live writer must never be taken for dead.
pub(crate) fn is_locked(file: &File, byte: u64) -> bool {
    any_is_locked(file, byte..byte + 1)
}

pub(crate) fn any_is_locked(file: &File, bytes: Range<u64>) -> bool {
    !bytes.is_empty()
        && control(file, system::GET_LOCK, bytes, Lock::Exclusive)
            .map_or(true, |found| i64::from(found.l_type) != i64::from(libc::F_UNLCK))
}

/// A number that changes when the machine restarts. Never zero.
pub(crate) fn boot_id() -> io::Result<u64> {
    static KNOWN: AtomicU64 = AtomicU64::new(0);
    if KNOWN.load(Relaxed) == 0 {
        KNOWN.store(xxhash_rust::xxh3::xxh3_64(&system::boot_name()?) | 1, Relaxed);
    }
    Ok(KNOWN.load(Relaxed))
}

/// Grows a file opened for appending. Unlike `ftruncate` this cannot shrink it under another process.
fn append_zeros(mut file: &File, len: u64) -> io::Result<()> {
    let zeros = vec![0; 1 << 20];
    loop {
        let missing = len.saturating_sub(file.metadata()?.len());
        if missing == 0 {
            return Ok(());
        }
        file.write_all(&zeros[..zeros.len().min(missing as usize)])?;
    }
}

/// Grows a file without filling it. A late `ftruncate` could shrink it, so one grower goes at a time, and the
/// others give up if it is stopped in the middle.
#[cfg(any(target_os = "macos", test))]
fn lengthen(file: &File, len: u64) -> io::Result<()> {
    /// A byte that no other lock uses.
    const GROWING: u64 = 8192;
    crate::fork::without_forks(|| {
        for _ in 0..1000 {
            if try_lock(file, GROWING, Lock::Exclusive)? {
                let grown =
                    file.metadata().and_then(|now| if now.len() < len { file.set_len(len) } else { Ok(()) });
                return try_lock(file, GROWING, Lock::Released).and(grown);
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Err(io::Error::other("another process was stopped while it grew the table"))
    })
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
    use rustix::io::Errno;

    use super::*;
    use crate::fork::PrivateFile;

    pub const SET_LOCK: libc::c_int = libc::F_OFD_SETLK;
    pub const GET_LOCK: libc::c_int = libc::F_OFD_GETLK;
    /// `pwrite` into pages never touched avoids a fault and a clearing for each.
    pub const PWRITE_FILLS_FASTER: bool = true;

    pub fn memory_file() -> io::Result<File> {
        let file = rustix::fs::memfd_create("rlrs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        rustix::fs::fchmod(&file, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR)?;
        Ok(file.into())
    }

    /// Asks for mapped shared memory to be one huge page (Linux 6.1). It is only a wish: the contents stay
    /// as they are, and after a refusal this process asks no more.
    pub fn collapse(address: *mut u8, len: usize) {
        const MADV_COLLAPSE: libc::c_int = 25;
        static REFUSED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        // SAFETY: this advice changes no byte.
        if !REFUSED.load(Relaxed) && unsafe { libc::madvise(address.cast(), len, MADV_COLLAPSE) } != 0 {
            REFUSED.store(io::Error::last_os_error().raw_os_error() != Some(libc::EAGAIN), Relaxed);
        }
    }

    fn own_path(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    /// Makes the file at least `end` long. With `reserve`, the disk holds room for `start..end`.
    pub fn grow(file: &File, start: u64, end: u64, reserve: bool) -> io::Result<()> {
        let start = if reserve { start } else { end - 1 };
        let allocate = || rustix::fs::fallocate(file, FallocateFlags::empty(), start, end - start);
        match rustix::io::retry_on_intr(allocate) {
            Err(Errno::OPNOTSUPP) => append_zeros(&File::options().append(true).open(own_path(file))?, end),
            result => Ok(result?),
        }
    }

    pub fn boot_name() -> io::Result<Vec<u8>> {
        std::fs::read("/proc/sys/kernel/random/boot_id")
    }

    /// Where this process sets its seat locks: a description of its own, never mapped or passed on, so
    /// that the locks end exactly when the process does.
    pub struct Locks(PrivateFile);

    impl Locks {
        pub fn new(table: &File) -> io::Result<Self> {
            PrivateFile::open(|| File::options().read(true).write(true).open(own_path(table))).map(Self)
        }

        pub fn file<'a>(&'a self, _table: &'a File) -> &'a File {
            self.0.file()
        }
    }

    /// A shared lock on one byte. It has a description of its own, so a forked child shares it, and it ends
    /// with the last copy.
    pub struct Share(File, u64);

    impl Share {
        pub fn new(table: &File, byte: u64) -> io::Result<Self> {
            let file = File::open(own_path(table))?;
            try_lock(&file, byte, Lock::Shared).map(|_| Self(file, byte))
        }

        pub fn is_alone(&self) -> bool {
            !is_locked(&self.0, self.1)
        }
    }
}

#[cfg(target_os = "macos")]
mod system {
    use std::mem::ManuallyDrop;
    use std::os::fd::{FromRawFd, RawFd};
    use std::sync::Mutex;

    use super::*;
    use crate::fork::{lock, without_forks};

    pub const SET_LOCK: libc::c_int = libc::F_SETLK;
    pub const GET_LOCK: libc::c_int = libc::F_GETLK;
    pub const PWRITE_FILLS_FASTER: bool = false;

    pub fn memory_file() -> io::Result<File> {
        tempfile::tempfile()
    }

    pub fn collapse(_address: *mut u8, _len: usize) {}

    pub fn grow(file: &File, _start: u64, end: u64, reserve: bool) -> io::Result<()> {
        if !reserve {
            return lengthen(file, end);
        }
        rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::APPEND)?;
        append_zeros(file, end)
    }

    pub fn boot_name() -> io::Result<Vec<u8>> {
        let mut name = vec![0u8; 64];
        let mut len = name.len();
        let key = c"kern.bootsessionuuid".as_ptr();
        // SAFETY: `name` has room for `len` bytes.
        match unsafe { libc::sysctlbyname(key, name.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0) }
        {
            0 => Ok(name),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Classic locks belong to the process and are not inherited, so the table's descriptor serves. They
    /// drop when any descriptor of the file closes, which is why a process opens each table only once.
    pub struct Locks;

    impl Locks {
        pub fn new(_table: &File) -> io::Result<Self> {
            Ok(Self)
        }

        pub fn file<'a>(&'a self, table: &'a File) -> &'a File {
            table
        }
    }

    /// The process's shares, which the kernel does not tell apart.
    static SHARES: Mutex<Vec<(RawFd, u64)>> = Mutex::new(Vec::new());

    /// A shared lock on one byte. Drop it before the table's file.
    pub struct Share(ManuallyDrop<File>, u64);

    impl Share {
        pub fn new(table: &File, byte: u64) -> io::Result<Self> {
            without_forks(|| {
                try_lock(table, byte, Lock::Shared)?;
                lock(&SHARES).push((table.as_raw_fd(), byte));
                // SAFETY: the descriptor is never closed through it, and outlives it.
                Ok(Self(ManuallyDrop::new(unsafe { File::from_raw_fd(table.as_raw_fd()) }), byte))
            })
        }

        pub fn is_alone(&self) -> bool {
            let own = (self.0.as_raw_fd(), self.1);
            without_forks(|| lock(&SHARES).iter().filter(|&&share| share == own).count()) == 1
                && !is_locked(&self.0, self.1)
        }
    }

    impl Drop for Share {
        fn drop(&mut self) {
            without_forks(|| {
                let (mut shares, own) = (lock(&SHARES), (self.0.as_raw_fd(), self.1));
                if let Some(position) = shares.iter().position(|&share| share == own) {
                    shares.swap_remove(position);
                }
                if !shares.contains(&own) {
                    let _ = try_lock(&self.0, self.1, Lock::Released);
                }
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    #[test]
    fn lengthening_takes_no_room_and_never_shrinks() {
        let file = tempfile::tempfile().unwrap();
        for len in [11 << 30, 4096] {
            super::lengthen(&file, len).unwrap();
        }
        let metadata = file.metadata().unwrap();
        assert_eq!((metadata.len(), metadata.blocks()), (11 << 30, 0));
    }
}
