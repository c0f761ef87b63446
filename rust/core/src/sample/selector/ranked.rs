//! A sorted map that also finds entries by their rank: a B-tree whose branches count what is under them.

const LEAF: usize = 96;
const BRANCH: usize = 64;

enum Node<K, V> {
    Leaf(Vec<(K, V)>),
    Branch(Box<Branch<K, V>>),
}

struct Branch<K, V> {
    /// The least key that belongs in each child but the first.
    bounds: Vec<K>,
    /// How many entries each child has, together with those before it.
    ends: Vec<u32>,
    children: Vec<Node<K, V>>,
}

/// Nodes are never merged. An empty one is dropped and a sparse one shrunk, so memory follows the entries.
pub(super) struct Ranked<K, V>(Node<K, V>);

impl<K, V> Default for Ranked<K, V> {
    fn default() -> Self {
        Self(Node::Leaf(Vec::new()))
    }
}

impl<K: Ord + Copy, V> Branch<K, V> {
    fn child_for(&self, key: &K) -> usize {
        self.bounds.partition_point(|bound| bound <= key)
    }

    /// Counting is quicker than a search, whose every step waits for the last.
    #[inline]
    fn child_at(&self, rank: u32) -> usize {
        self.ends.iter().map(|&end| u32::from(end <= rank)).sum::<u32>() as usize
    }

    #[inline]
    fn start(&self, child: usize) -> u32 {
        child.checked_sub(1).map_or(0, |before| self.ends[before])
    }
}

impl<K: Ord + Copy, V> Node<K, V> {
    fn len(&self) -> u32 {
        match self {
            Self::Leaf(entries) => entries.len() as u32,
            Self::Branch(branch) => branch.start(branch.ends.len()),
        }
    }

    /// If the node was full, returns its upper half and the least key that belongs there.
    fn insert(&mut self, key: K, value: V) -> Option<(K, Self)> {
        match self {
            Self::Leaf(entries) => {
                entries.insert(entries.partition_point(|(own, _)| *own < key), (key, value));
                let upper = (entries.len() == LEAF).then(|| entries.split_off(LEAF / 2))?;
                entries.shrink_to_fit();
                Some((upper[0].0, Self::Leaf(upper)))
            }
            Self::Branch(branch) => {
                let child = branch.child_for(&key);
                branch.ends[child..].iter_mut().for_each(|end| *end += 1);
                let (bound, upper) = branch.children[child].insert(key, value)?;
                let Branch { bounds, ends, children } = &mut **branch;
                ends.insert(child, ends[child] - upper.len());
                bounds.insert(child, bound);
                children.insert(child + 1, upper);
                let children = (children.len() == BRANCH).then(|| children.split_off(BRANCH / 2))?;
                let kept = ends[BRANCH / 2 - 1];
                let ends = ends.drain(BRANCH / 2..).map(|end| end - kept).collect();
                let upper = Branch { bounds: bounds.split_off(BRANCH / 2), ends, children };
                Some((bounds.pop()?, Self::Branch(Box::new(upper))))
            }
        }
    }

    fn remove(&mut self, key: &K) -> Option<V> {
        match self {
            Self::Leaf(entries) => {
                let (_, value) = entries.remove(entries.binary_search_by(|(own, _)| own.cmp(key)).ok()?);
                if entries.len() < entries.capacity() / 4 {
                    entries.shrink_to(2 * entries.len());
                }
                Some(value)
            }
            Self::Branch(branch) => {
                let child = branch.child_for(key);
                let value = branch.children[child].remove(key)?;
                branch.ends[child..].iter_mut().for_each(|end| *end -= 1);
                // A branch has at least two children.
                if branch.children[child].len() == 0 {
                    branch.children.remove(child);
                    branch.ends.remove(child);
                    branch.bounds.remove(child.saturating_sub(1));
                }
                if branch.children.len() == 1 {
                    *self = branch.children.swap_remove(0);
                }
                Some(value)
            }
        }
    }

    fn visit_from(&self, rank: u32, visit: &mut impl FnMut(&(K, V))) {
        match self {
            Self::Leaf(entries) => entries.iter().skip(rank as usize).for_each(visit),
            Self::Branch(branch) => (branch.child_at(rank)..branch.children.len()).for_each(|child| {
                branch.children[child].visit_from(rank.saturating_sub(branch.start(child)), visit);
            }),
        }
    }
}

impl<K: Ord + Copy, V> Ranked<K, V> {
    pub fn len(&self) -> u32 {
        self.0.len()
    }

    /// `key` must not be there yet.
    pub fn insert(&mut self, key: K, value: V) {
        if let Some((bound, upper)) = self.0.insert(key, value) {
            let lower = std::mem::take(self).0;
            let ends = vec![lower.len(), lower.len() + upper.len()];
            self.0 =
                Node::Branch(Box::new(Branch { bounds: vec![bound], ends, children: vec![lower, upper] }));
        }
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.0.remove(key)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let mut node = &mut self.0;
        loop {
            match node {
                Node::Leaf(entries) => {
                    let at = entries.binary_search_by(|(own, _)| own.cmp(key)).ok()?;
                    return Some(&mut entries[at].1);
                }
                Node::Branch(branch) => {
                    let child = branch.child_for(key);
                    node = &mut branch.children[child];
                }
            }
        }
    }

    /// How many keys are less than `key`.
    pub fn rank(&self, key: &K) -> u32 {
        let (mut node, mut before) = (&self.0, 0);
        loop {
            match node {
                Node::Leaf(entries) => return before + entries.partition_point(|(own, _)| own < key) as u32,
                Node::Branch(branch) => {
                    let child = branch.child_for(key);
                    (node, before) = (&branch.children[child], before + branch.start(child));
                }
            }
        }
    }

    /// The entry that has `rank` before it, which is less than `len`. It is not read, so a caller that finds
    /// many before it reads any lets their cache misses overlap.
    #[inline]
    pub fn at(&self, mut rank: u32) -> &(K, V) {
        let mut node = &self.0;
        loop {
            match node {
                Node::Leaf(entries) => return &entries[rank as usize],
                Node::Branch(branch) => {
                    let child = branch.child_at(rank);
                    (node, rank) = (&branch.children[child], rank - branch.start(child));
                }
            }
        }
    }

    /// Visits, in order, the entries from `rank` on.
    pub fn visit_from(&self, rank: u32, mut visit: impl FnMut(&(K, V))) {
        self.0.visit_from(rank, &mut visit);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};

    use super::Ranked;
    use crate::random::Random;

    #[test]
    fn it_agrees_with_a_btree_map_as_it_grows_and_empties() {
        let (mut ours, mut plain) = (Ranked::default(), BTreeMap::new());
        let random = &mut Random::seed_from_u64(0);
        for (keys, adding) in [(0..40_000, 0.9), (30_000..50_000, 0.5), (0..50_000, 0.0), (0..300, 0.6)] {
            for step in 0..4 * keys.len() {
                let key: u32 = random.random_range(keys.clone());
                if !random.random_bool(adding) {
                    assert_eq!(ours.remove(&key), plain.remove(&key));
                } else if plain.insert(key, step).is_none() {
                    ours.insert(key, step);
                } else {
                    *ours.get_mut(&key).unwrap() = step;
                }
            }
            let all: Vec<_> = plain.iter().map(|(&key, &value)| (key, value)).collect();
            assert_eq!(ours.len() as usize, all.len());
            for (rank, entry) in (0..).zip(&all) {
                assert_eq!(
                    (ours.at(rank), ours.rank(&entry.0), ours.rank(&(entry.0 + 1))),
                    (entry, rank, rank + 1)
                );
            }
            let mut visited = Vec::new();
            ours.visit_from(ours.len() / 3, |&entry| visited.push(entry));
            assert_eq!(visited, all[all.len() / 3..]);
        }
        plain.keys().for_each(|key| assert!(ours.remove(key).is_some()));
        assert!(matches!(ours.0, super::Node::Leaf(entries) if entries.capacity() < 4));
    }
}
