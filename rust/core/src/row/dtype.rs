//! Element types, and the conversions between them that lose nothing.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($variant:ident $name:literal $size:literal,)*) => {
        /// The order is part of the file format: a row stores the position in this list.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum DType {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl DType {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1,
    U8 "uint8" 1,
    U16 "uint16" 2,
    U32 "uint32" 4,
    U64 "uint64" 8,
    I8 "int8" 1,
    I16 "int16" 2,
    I32 "int32" 4,
    I64 "int64" 8,
    F16 "float16" 2,
    BF16 "bfloat16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    C32 "complex32" 4,
    C64 "complex64" 8,
    C128 "complex128" 16,
    F128 "float128" 16,
    C256 "complex256" 32,
    F8E4M3Fn "float8_e4m3fn" 1,
    F8E4M3Fnuz "float8_e4m3fnuz" 1,
    F8E5M2 "float8_e5m2" 1,
    F8E5M2Fnuz "float8_e5m2fnuz" 1,
    F8E8M0Fnu "float8_e8m0fnu" 1,
    F4E2M1FnX2 "float4_e2m1fn_x2" 1,
}

/// One element of any type that has arithmetic here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i128),
    Real(f64),
    Complex(f64, f64),
}

impl Number {
    /// The value, unless it has an imaginary part. Large integers round.
    #[inline]
    pub fn real(self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(value as f64),
            Self::Real(value) => Some(value),
            Self::Complex(real, imaginary) => (imaginary == 0.0).then_some(real),
        }
    }

    #[inline]
    pub fn integer(self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(value),
            _ => self.real().filter(|value| value.fract() == 0.0).map(|value| value as i128),
        }
    }

    fn exact_real(self) -> Option<f64> {
        self.real().filter(|&real| !matches!(self, Self::Int(value) if real as i128 != value))
    }
}

impl std::fmt::Display for Number {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Int(value) => write!(out, "{value}"),
            Self::Real(value) => write!(out, "{value:?}"),
            Self::Complex(real, imaginary) => write!(out, "({real}{imaginary:+}j)"),
        }
    }
}

impl DType {
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    pub fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64)
    }

    /// The type of each half of a complex number.
    fn part(self) -> Option<Self> {
        match self {
            Self::C32 => Some(Self::F16),
            Self::C64 => Some(Self::F32),
            Self::C128 => Some(Self::F64),
            _ => None,
        }
    }

    /// The element at the start of `bytes`. None for the types that are only ever copied.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8]) -> Option<Number> {
        macro_rules! read {
            ($type:ty) => {
                <$type>::from_le_bytes(*bytes.first_chunk()?)
            };
        }
        Some(match self {
            Self::Bool => Number::Int((read!(u8) != 0).into()),
            Self::U8 => Number::Int(read!(u8).into()),
            Self::U16 => Number::Int(read!(u16).into()),
            Self::U32 => Number::Int(read!(u32).into()),
            Self::U64 => Number::Int(read!(u64).into()),
            Self::I8 => Number::Int(read!(i8).into()),
            Self::I16 => Number::Int(read!(i16).into()),
            Self::I32 => Number::Int(read!(i32).into()),
            Self::I64 => Number::Int(read!(i64).into()),
            Self::F16 => Number::Real(read!(f16).into()),
            Self::BF16 => Number::Real(read!(bf16).into()),
            Self::F32 => Number::Real(read!(f32).into()),
            Self::F64 => Number::Real(read!(f64)),
            _ => return self.decode_complex(bytes),
        })
    }

    #[inline(never)]
    fn decode_complex(self, bytes: &[u8]) -> Option<Number> {
        let part = self.part()?;
        Some(Number::Complex(part.decode(bytes)?.real()?, part.decode(bytes.get(part.size()..)?)?.real()?))
    }

    /// Writes `number` into one element. Floats round only if `round` is set, and never to infinity.
    #[inline]
    pub fn encode(self, number: Number, round: bool, into: &mut [u8]) -> Option<()> {
        macro_rules! integer {
            ($type:ty) => {
                into.copy_from_slice(&<$type>::try_from(number.integer()?).ok()?.to_le_bytes())
            };
        }
        macro_rules! float {
            ($narrow:expr) => {{
                let wide = number.exact_real()?;
                let narrow = $narrow(wide);
                let kept = f64::from(narrow) == wide || wide.is_nan() || (round && narrow.is_finite());
                kept.then(|| into.copy_from_slice(&narrow.to_le_bytes()))?
            }};
        }
        match self {
            Self::Bool => into[0] = number.integer().filter(|value| matches!(value, 0 | 1))? as u8,
            Self::U8 => integer!(u8),
            Self::U16 => integer!(u16),
            Self::U32 => integer!(u32),
            Self::U64 => integer!(u64),
            Self::I8 => integer!(i8),
            Self::I16 => integer!(i16),
            Self::I32 => integer!(i32),
            Self::I64 => integer!(i64),
            Self::F16 => float!(f16::from_f64),
            Self::BF16 => float!(bf16::from_f64),
            Self::F32 => float!(|wide| wide as f32),
            Self::F64 => float!(|wide: f64| wide),
            _ => {
                let part = self.part()?;
                let (real, imaginary) = match number {
                    Number::Complex(real, imaginary) => (Number::Real(real), Number::Real(imaginary)),
                    real => (real, Number::Int(0)),
                };
                let (first, second) = into.split_at_mut(part.size());
                part.encode(real, round, first)?;
                part.encode(imaginary, round, second)?;
            }
        }
        Some(())
    }

    /// Converts every element, keeping its value; only float64 to float32 may round. The error is the first
    /// value that does not fit, or None where the type has no conversions.
    pub fn cast(self, bytes: &[u8], to: Self) -> Result<Vec<u8>, Option<Number>> {
        let mut out = vec![0; bytes.len() / self.size() * to.size()];
        let mut convert = |from: Self, to: Self, round| {
            bytes.chunks_exact(from.size()).zip(out.chunks_exact_mut(to.size())).try_for_each(|(old, new)| {
                let number = from.decode(old).ok_or(None)?;
                to.encode(number, round, new).ok_or(Some(number))
            })
        };
        match (self, to) {
            (Self::F64, Self::F32) => convert(Self::F64, Self::F32, true)?,
            _ => convert(self, to, false)?,
        }
        Ok(out)
    }

    /// Every element as a real number.
    pub fn reals(self, bytes: &[u8]) -> Option<Vec<f64>> {
        if self == Self::F32 {
            return Some(bytes.as_chunks().0.iter().map(|&each| f32::from_le_bytes(each).into()).collect());
        }
        bytes.chunks_exact(self.size()).map(|each| self.decode(each)?.real()).collect()
    }

    /// Whether any element is not zero.
    pub fn any(self, bytes: &[u8]) -> bool {
        match self {
            Self::Bool => bytes.iter().any(|&byte| byte != 0),
            _ => bytes
                .chunks_exact(self.size())
                .any(|each| self.decode(each).and_then(Number::real) != Some(0.0)),
        }
    }
}
