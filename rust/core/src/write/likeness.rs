//! Which rows of a write are likely to resemble each other. A wrong guess costs bytes, and nothing else.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::streams::Origin;
use crate::error::Result;
use crate::row::skeleton::Skeleton;
use crate::row::{Flat, Path};
use crate::table::ring::Ring;

/// For each row a number for its stream, which rows have without links too. Empty if nothing is compressed.
pub(super) fn streams(ring: Ring, parts: &[Flat], origin: Origin) -> Result<Vec<u64>> {
    if ring.layout.packs == 0 {
        return Ok(Vec::new());
    }
    let usual = [Path::of(&["collector", "traj_ids"]), Path::of(&["episode"])];
    let id_keys = ring.body.schema.settings.episodes.as_ref().map_or(&usual[..], |links| &links.id_keys);
    let rows = parts.iter().map(Flat::rows).sum();
    let mut streams = Vec::with_capacity(rows);
    for part in parts.iter().filter(|part| part.rows() > 0) {
        let skeleton = Skeleton::cached(&part.skeleton)?;
        let id = id_keys.iter().find_map(|key| skeleton.find(key));
        for own in 0..part.rows() {
            let (row, hash) = (streams.len(), |name: &[u8]| xxh3_64_with_seed(name, origin.source));
            streams.push(match (origin.streams, id) {
                (Some(given), _) => hash(&given[row / (rows / given.len())].to_le_bytes()),
                (None, Some(id)) => hash(part.cell(id.index, own)),
                (None, None) => hash(&origin.steps.map_or(0, |steps| row / steps.max(1)).to_le_bytes()),
            });
        }
    }
    Ok(streams)
}
