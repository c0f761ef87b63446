//! Rows and batches on their way out, in memory that the caller takes over.

use std::collections::HashMap;
use std::sync::Arc;

use super::dtype::{DType, Number};
use super::skeleton::{Container, Key, Kind, Leaf, Names, Node};
use crate::buffer::Buffer;
use crate::error::Result;

pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub data: Buffer,
}

impl Array {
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

pub enum Value {
    None,
    Leaf(Kind, Array),
    /// Rows of different lengths, end to end, and where each starts.
    Jagged {
        values: Array,
        offsets: Array,
    },
    /// Only a TensorDict has a `batch_size` and `names`.
    Branch {
        container: Container,
        batch_size: Vec<usize>,
        names: Names,
        entries: Vec<(Key, Value)>,
    },
    /// A named type, and what to rebuild it from.
    Named(Arc<str>, Box<Value>),
    /// One value for each row of a batch, where they do not stack.
    Rows(Vec<Value>),
}

impl Value {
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

    /// Puts each value at its path, in a dict or TensorDict, making the levels between. Paths that start alike
    /// must be adjacent. The error is a path at which something is in the way.
    pub(crate) fn insert_all<'p>(
        &mut self,
        values: Vec<(&'p [Key], Self)>,
        depth: usize,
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
        let taken: HashMap<Key, usize> = entries.iter().map(|(key, _)| key.clone()).zip(0..).collect();
        let mut values = values.into_iter().peekable();
        while let Some((path, value)) = values.next() {
            let (key, is_last) = (&path[depth], path.len() == depth + 1);
            let position = match (taken.get(key), is_last) {
                (Some(_), true) => return Err(path),
                (Some(&position), false) => position,
                (None, true) => {
                    entries.push((key.clone(), value));
                    continue;
                }
                (None, false) => {
                    let (container, batch_size, names) = (*container, batch_size.clone(), names.clone());
                    entries.push((
                        key.clone(),
                        Self::Branch { container, batch_size, names, entries: Vec::new() },
                    ));
                    entries.len() - 1
                }
            };
            let mut below = vec![(path, value)];
            below.extend(std::iter::from_fn(|| values.next_if(|(other, _)| other[depth] == *key)));
            entries[position].1.insert_all(below, depth + 1)?;
        }
        Ok(())
    }

    /// Puts `value` at `path` in a dict or TensorDict, making the levels between. False if something else,
    /// such as a tuple, is in the way.
    pub(crate) fn insert(&mut self, path: &[Key], value: Self) -> bool {
        let Self::Branch {
            container: container @ (Container::Dict | Container::TensorDict),
            batch_size,
            names,
            entries,
        } = self
        else {
            return false;
        };
        let Some((first, rest)) = path.split_first() else { return false };
        let position = entries.iter().position(|(key, _)| key == first).unwrap_or_else(|| {
            let level = match rest {
                [] => Self::None,
                _ => Self::Branch {
                    container: *container,
                    batch_size: batch_size.clone(),
                    names: names.clone(),
                    entries: Vec::new(),
                },
            };
            entries.push((first.clone(), level));
            entries.len() - 1
        });
        if rest.is_empty() {
            entries[position].1 = value;
            return true;
        }
        entries[position].1.insert(rest, value)
    }
}

/// `batch` followed by a row's own sizes.
pub(crate) fn shape(batch: &[usize], own: &[u32]) -> Vec<usize> {
    batch.iter().copied().chain(own.iter().map(|&size| size as usize)).collect()
}
