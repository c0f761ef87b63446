//! Rows and batches on their way out, in memory that the caller takes over.

use std::collections::HashMap;
use std::sync::Arc;

use super::dtype::{DType, Number};
use super::skeleton::{Container, Key, Kind, Leaf, Names, Node};
use crate::buffer::Buffer;
use crate::error::Result;

pub struct Array<'a> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub data: Buffer<'a>,
}

impl Array<'static> {
    /// The caller fills it.
    pub(crate) fn new(dtype: DType, shape: Vec<usize>) -> Result<Self> {
        let len = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        Ok(Self { dtype, shape, data: Buffer::new(len)? })
    }

    pub(crate) fn collect<const N: usize>(
        dtype: DType,
        shape: &[usize],
        elements: impl Iterator<Item = [u8; N]>,
    ) -> Result<Self> {
        let mut array = Self::new(dtype, shape.to_vec())?;
        for (place, element) in array.data.as_chunks_mut().0.iter_mut().zip(elements) {
            *place = element;
        }
        Ok(array)
    }

    pub fn integers(shape: &[usize], values: impl Iterator<Item = u64>) -> Result<Self> {
        Self::collect(DType::I64, shape, values.map(u64::to_le_bytes))
    }

    pub(crate) fn flags(shape: &[usize], flags: &[bool]) -> Result<Self> {
        Self::collect(DType::Bool, shape, flags.iter().map(|&flag| [u8::from(flag)]))
    }
}

impl Array<'_> {
    /// The bytes that the shape covers.
    pub fn bytes(&self) -> &[u8] {
        &self.data[..self.shape.iter().product::<usize>() * self.dtype.size()]
    }

    /// Sets to one the whole of each row whose flag is set.
    pub(crate) fn raise(&mut self, flags: &[bool]) {
        let (dtype, width) = (self.dtype, self.bytes().len() / flags.len().max(1));
        for row in (0..flags.len()).filter(|&row| flags[row]) {
            for element in self.data[row * width..][..width].chunks_exact_mut(dtype.size()) {
                dtype.encode(Number::Int(1), false, element);
            }
        }
    }
}

pub enum Value<'a> {
    None,
    Leaf(Kind, Array<'a>),
    /// Rows of different lengths, end to end, and where each starts.
    Jagged {
        values: Array<'a>,
        offsets: Array<'a>,
    },
    /// Only a TensorDict has a `batch_size` and `names`.
    Branch {
        container: Container,
        batch_size: Vec<usize>,
        names: Names,
        entries: Vec<(Key, Value<'a>)>,
    },
    /// A named type, and what to rebuild it from.
    Named(Arc<str>, Box<Value<'a>>),
    /// One value for each row of a batch, where they do not stack.
    Rows(Vec<Value<'a>>),
}

impl Value<'_> {
    /// The value with this skeleton, whose TensorDicts have `batch` before their own sizes.
    pub(crate) fn build(
        node: &Node,
        dims: &[u32],
        batch: &[usize],
        leaf: &mut impl FnMut(&Leaf) -> Result<Self>,
    ) -> Result<Self> {
        Ok(match node {
            Node::None => Self::None,
            Node::Leaf(own) => leaf(own)?,
            Node::Branch { container, dims: own, names, entries } => {
                let mut built = Vec::with_capacity(entries.len() + 3);
                for (key, node) in entries {
                    built.push((key.clone(), Self::build(node, dims, batch, leaf)?));
                }
                Self::Branch {
                    container: *container,
                    batch_size: shape(batch, &dims[own.clone()]),
                    names: names.clone(),
                    entries: built,
                }
            }
            Node::Class(name, inner) | Node::Object(name, inner) => {
                Self::Named(name.clone(), Self::build(inner, dims, batch, leaf)?.into())
            }
        })
    }

    pub fn get(&mut self, path: &[Key]) -> Option<&mut Self> {
        let Some((first, rest)) = path.split_first() else { return Some(self) };
        match self {
            Self::Branch { entries, .. } => entries.iter_mut().find(|(key, _)| key == first)?.1.get(rest),
            Self::Named(_, inner) => inner.get(path),
            _ => None,
        }
    }

    /// Moves each value to its path, in a dict or TensorDict, making the levels between. Paths that start alike
    /// must be adjacent. The error is a path at which something is in the way: a level that is no dict, such as a
    /// tuple, or without `replace` an entry.
    pub(crate) fn insert_all<'p>(
        &mut self,
        values: &mut [(&'p [Key], Self)],
        replace: bool,
    ) -> std::result::Result<(), &'p [Key]> {
        self.insert_below(0, values, replace)
    }

    /// `insert_all` of one value, which replaces what is there. False if it has no place.
    pub(crate) fn insert(&mut self, path: &[Key], value: Self) -> bool {
        self.insert_all(&mut [(path, value)], true).is_ok()
    }

    fn insert_below<'p>(
        &mut self,
        depth: usize,
        values: &mut [(&'p [Key], Self)],
        replace: bool,
    ) -> std::result::Result<(), &'p [Key]> {
        let Self::Branch {
            container: container @ (Container::Dict | Container::TensorDict),
            batch_size,
            names,
            entries,
        } = self
        else {
            return values.first().map_or(Ok(()), |&(path, _)| Err(path));
        };
        // A search for each of many values would take the square of their number.
        let index: Option<HashMap<Key, usize>> =
            (values.len() > 8).then(|| entries.iter().map(|(key, _)| key.clone()).zip(0..).collect());
        for alike in values.chunk_by_mut(|(one, _), (other, _)| one.get(depth) == other.get(depth)) {
            let path = alike[0].0;
            let key = path.get(depth).ok_or(path)?;
            let found = match &index {
                Some(index) => index.get(key).copied(),
                None => entries.iter().position(|(own, _)| own == key),
            };
            if alike.len() == 1 && path.len() == depth + 1 {
                let value = std::mem::replace(&mut alike[0].1, Self::None);
                match found {
                    None => entries.push((key.clone(), value)),
                    Some(position) if replace => entries[position].1 = value,
                    Some(_) => return Err(path),
                }
                continue;
            }
            let position = found.unwrap_or_else(|| {
                let (container, batch_size, names) = (*container, batch_size.clone(), names.clone());
                entries
                    .push((key.clone(), Self::Branch { container, batch_size, names, entries: Vec::new() }));
                entries.len() - 1
            });
            entries[position].1.insert_below(depth + 1, alike, replace)?;
        }
        Ok(())
    }
}

/// `batch` followed by a row's own sizes.
pub(crate) fn shape(batch: &[usize], own: &[u32]) -> Vec<usize> {
    batch.iter().copied().chain(own.iter().map(|&size| size as usize)).collect()
}
