//! Publishing a table's description in one atomic step, from any process.
//!
//! Descriptions are JSON, appended after the header. One word says where the appended ones end, which is
//! current, and whether it is sealed. The sealed one has the rows' form, and the body starts after the end
//! that was sealed with it, so a loser of the race writes only into room that it had claimed before.

use std::sync::atomic::{AtomicU8, Ordering::*};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::file::{Body, Table, truncated};
use super::header::HEADER_LEN;
use super::local::ArenaMaps;
use super::schema::{Field, Form, Layout, Level, PAGE, Schema, Settings};
use crate::error::{During, Error, Result, refuse};
use crate::memory::Mapping;
use crate::update::update;

const UNIT: usize = 64;
/// A description's length and checksum stand before it.
const PREFIX: usize = 16;

/// An unknown key is refused everywhere but in the notes: it may change what the bytes mean.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Document {
    pub settings: Settings,
    pub form: Option<Form>,
    pub layout: Option<Layout>,
}

/// Bit 63: sealed. Bits 32 to 62: the end, in units. Bits 0 to 31: one more than the current one's start.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Place(u64);

impl Place {
    pub fn is_sealed(self) -> bool {
        self.0 >> 63 == 1
    }

    fn end(self) -> usize {
        (self.0 >> 32 & 0x7FFF_FFFF) as usize * UNIT
    }

    /// Where the body starts in the file, once sealed.
    pub fn body(self) -> usize {
        (HEADER_LEN + self.end()).next_multiple_of(PAGE)
    }
}

impl Table {
    pub(crate) fn place(&self) -> Place {
        Place(self.header().document.load(Acquire))
    }

    pub(crate) fn document(&self, place: Place) -> Result<Document> {
        let Some(start) = (place.0 as u32 as usize).checked_sub(1) else { return Ok(Document::default()) };
        let (start, bad) = (HEADER_LEN + start * UNIT, || Error::damaged("its description cannot be read"));
        let room =
            self.file_len()?.min(HEADER_LEN + place.end()).checked_sub(start + PREFIX).ok_or_else(bad)?;
        let map = Mapping::new(&self.file, start, PREFIX + room, false)?;
        let len = map.word(0).load(Relaxed) as usize;
        if len > room {
            return Err(bad());
        }
        let mut text = vec![0; len];
        map.read(PREFIX, &mut text);
        if xxh3_64(&text) != map.word(8).load(Relaxed) {
            return Err(bad());
        }
        serde_json::from_slice(&text).map_err(|error| match error.is_data() {
            true => Error::newer(format!("its description has {}", error.to_string().escape_debug())),
            false => bad(),
        })
    }

    /// Makes `document` current unless one has been sealed, or replaced `base` as current. With a `body`
    /// length it seals it, after reserving that room.
    fn publish(&self, base: Place, document: &Document, body: Option<usize>) -> Result<bool> {
        let Ok(text) = serde_json::to_vec(document) else { refuse!("The table's settings are not JSON.") };
        let word = &self.header().document;
        let units = (PREFIX + text.len()).div_ceil(UNIT) as u64;
        let overtaken = |now: u64| Place(now).is_sealed() || now as u32 != base.0 as u32;
        let Some(before) =
            update(word, AcqRel, Acquire, |now| (!overtaken(now)).then(|| now + (units << 32)))
        else {
            return Ok(false);
        };
        let start = Place(before).end();
        fail_point!("description.claimed");
        self.grow(HEADER_LEN + start, HEADER_LEN + start + units as usize * UNIT)?;
        fail_point!("description.reserved");
        let prefix = [(text.len() as u64).to_le_bytes(), xxh3_64(&text).to_le_bytes()];
        self.write_at(HEADER_LEN + start, &[prefix.as_flattened(), &text].concat())?;
        fail_point!("description.written");
        loop {
            let now = word.load(Acquire);
            if overtaken(now) {
                return Ok(false);
            }
            if let Some(len) = body {
                self.grow(HEADER_LEN, Place(now).body() + len)?;
            }
            fail_point!("description.body_reserved");
            let next = u64::from(body.is_some()) << 63 | now >> 32 << 32 | (start / UNIT + 1) as u64;
            if word.compare_exchange(now, next, AcqRel, Acquire).is_ok() {
                fail_point!("description.current");
                return Ok(true);
            }
        }
    }

    #[inline]
    pub(super) fn body(&self) -> Result<Option<&Body>> {
        if let Some(body) = self.body.get() {
            return Ok(Some(body));
        }
        let place = self.place();
        if !place.is_sealed() {
            return Ok(None);
        }
        let load = || {
            let document = self.document(place)?;
            let schema =
                (document.form.and_then(|form| Schema::new(self.identity, document.settings, form).ok()))
                    .filter(|schema| Some(&schema.layout) == document.layout.as_ref())
                    .ok_or_else(|| Error::damaged("its layout does not follow from its fields"))?;
            let (start, len, found) = (place.body(), schema.layout.arena, self.file_len()?);
            if found < start + len {
                return Err(truncated(found, start + len));
            }
            let map = Mapping::new(&self.file, start, len, self.writable)?;
            let levels = Level::all(schema.layout.tree, self.capacity() as usize);
            Ok(Box::new(Body { schema, start, map, arena: ArenaMaps::default(), levels }))
        };
        self.body.get_or_try_init(load).map(Some)
    }

    /// A fixed table's fields, and the body in which their offsets count.
    pub fn fields(&self) -> Result<Option<(&[Field], &[AtomicU8])>> {
        Ok(self.body()?.map(|body| (&body.schema.layout.fields[..], body.map.bytes())))
    }

    /// Makes every row written so far survive a power loss.
    pub fn flush(&self) -> Result<()> {
        if !self.identity.checksums {
            return Ok(());
        }
        if let Some(body) = self.body()? {
            body.arena.flush()?;
            body.map.flush()?;
        }
        self.control.flush()?;
        self.file.sync_all().during(|| "Cannot flush the table".into())
    }

    pub fn settings(&self) -> Result<Settings> {
        match self.body()? {
            Some(body) => Ok(body.schema.settings.clone()),
            None => self.unsealed_settings(),
        }
    }

    /// Building a buffer asks for them several times. The lock is only tried, so one that a fork leaves held stops nobody.
    fn unsealed_settings(&self) -> Result<Settings> {
        let (place, mut last) = (self.place(), self.last_settings.try_lock().ok());
        if let Some((_, settings)) = last.as_deref().and_then(Option::as_ref).filter(|(at, _)| *at == place.0)
        {
            return Ok(settings.clone());
        }
        let settings = self.document(place)?.settings;
        last.iter_mut().for_each(|last| **last = Some((place.0, settings.clone())));
        Ok(settings)
    }

    /// Replaces the settings. False if the first write has already fixed them.
    pub fn configure(&self, settings: Settings) -> Result<bool> {
        self.require_writable()?;
        let document = Document { settings, ..Document::default() };
        while !self.place().is_sealed() {
            if self.publish(self.place(), &document, None)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Fixes the schema that `propose` makes of the current settings, unless another process is first.
    pub(crate) fn seal(&self, propose: impl Fn(Settings) -> Result<Schema>) -> Result<()> {
        loop {
            let place = self.place();
            if place.is_sealed() {
                return Ok(());
            }
            let Schema { settings, form, layout, .. } = propose(self.document(place)?.settings)?;
            let len = layout.arena;
            // A body that cannot be mapped must not be sealed.
            Mapping::new(&self.file, 0, len, false)?;
            self.publish(place, &Document { settings, form: Some(form), layout: Some(layout) }, Some(len))?;
        }
    }
}
