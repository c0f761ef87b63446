//! Which values a table compresses, and the bytes that one value becomes.
//!
//! A coded value is a byte that gives its method, and then the value as it is or one zstd frame of it. A value
//! that has a key frame is first replaced by its difference from that frame, byte by byte. A difference lines up
//! at any size of frame, and is small under sensor noise, where zstd would find no match in a prefix.

use std::cell::RefCell;

use serde::{Deserialize, Serialize};
use zstd::zstd_safe::{CCtx, DCtx, get_frame_content_size};

use crate::buffer::afford;
use crate::error::{Error, Result, refuse};
use crate::row::Path;

/// A value of up to this many bytes stays as it is: its reference would take most of what it could save.
const WIDEST_PLAIN: usize = 128;
const PLAIN: u8 = 0;
const ZSTD: u8 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Compression {
    /// Each stands for all that is under it, and under its twin in `next`.
    pub keys: Vec<Path>,
    pub level: i32,
}

impl Compression {
    fn is_under(key: &Path, path: &Path) -> bool {
        path.0.starts_with(&key.0) || (path.is_next() && path.0[1..].starts_with(&key.0))
    }

    /// Refuses fixed fields that lack one of the keys.
    pub(crate) fn require_keys<'a>(&self, paths: impl Iterator<Item = &'a Path> + Clone) -> Result<()> {
        if let Some(key) = self.keys.iter().find(|key| !paths.clone().any(|path| Self::is_under(key, path))) {
            let present: Vec<_> = paths.take(20).map(Path::to_string).collect();
            refuse!(
                "compress names {key}, but the rows have only {}. Nothing was written.",
                present.join(", ")
            );
        }
        Ok(())
    }

    /// Whether a value of `len` bytes at `path` is compressed. Part of the format.
    pub(crate) fn covers(&self, path: &Path, len: usize) -> bool {
        len > WIDEST_PLAIN && self.keys.iter().any(|key| Self::is_under(key, path))
    }
}

thread_local! {
    static ENCODER: RefCell<CCtx<'static>> = RefCell::default();
    static DECODER: RefCell<DCtx<'static>> = RefCell::default();
}

/// Replaces `into` by the coded value, which is at most one byte longer.
pub(super) fn encode(value: &[u8], level: i32, into: &mut Vec<u8>) -> Result<()> {
    resize(into, 1 + value.len())?;
    let (method, rest) = into.split_at_mut(1);
    // zstd also fails if its frame does not fit.
    let len = ENCODER.with_borrow_mut(|encoder| encoder.compress(rest, value, level));
    match len.ok().filter(|&len| len < value.len()) {
        Some(len) => {
            method[0] = ZSTD;
            into.truncate(1 + len);
        }
        None => {
            method[0] = PLAIN;
            rest.copy_from_slice(value);
        }
    }
    Ok(())
}

/// Replaces `into` by the value in `coded`, which must have `len` bytes.
pub(super) fn decode(coded: &[u8], len: usize, into: &mut Vec<u8>) -> Result<()> {
    let is_whole = match coded {
        [PLAIN, value @ ..] if value.len() == len => {
            resize(into, len)?;
            into.copy_from_slice(value);
            true
        }
        // No block of zstd is shorter than four bytes, or gives more than 128 KiB.
        [ZSTD, frame @ ..]
            if len >> 15 <= frame.len() && get_frame_content_size(frame).ok() == Some(Some(len as u64)) =>
        {
            resize(into, len)?;
            DECODER.with_borrow_mut(|decoder| decoder.decompress(&mut into[..], frame)) == Ok(len)
        }
        _ => false,
    };
    is_whole.then_some(()).ok_or_else(|| Error::damaged("a compressed value cannot be decoded"))
}

pub(super) fn subtract(value: &[u8], key: &[u8], into: &mut Vec<u8>) -> Result<()> {
    resize(into, value.len())?;
    into.iter_mut().zip(value).zip(key).for_each(|((into, value), key)| *into = value.wrapping_sub(*key));
    Ok(())
}

pub(super) fn add(difference: &mut [u8], key: &[u8]) {
    difference.iter_mut().zip(key).for_each(|(byte, key)| *byte = byte.wrapping_add(*key));
}

pub(super) fn resize(bytes: &mut Vec<u8>, len: usize) -> Result<()> {
    afford(if len > bytes.capacity() { len } else { 0 }, 2).map(|()| bytes.resize(len, 0))
}
