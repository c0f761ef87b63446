//! The generator behind every draw. A seed gives the same batch only as long as this stays.

pub(crate) type Random = rand_xoshiro::Xoshiro256PlusPlus;
