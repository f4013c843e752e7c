//! The types of a tensor's elements.

use std::fmt;
use std::str::FromStr;

use hal_core::{Error, Result, error};
use half::{bf16, f16};

use crate::bytes::little_endian;

/// The type of a tensor's elements. It prints and parses as in IREE's tools: `f32`, `ui8`, `i1`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ElementType(
    /// IREE's encoding: the number format in the top byte, and the width in bits in the bottom one.
    pub(crate) u32,
);

/// How to read the bits of an [`ElementType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementKind {
    /// Bits with no stated meaning.
    Opaque,
    /// A byte that is 0 or 1.
    Bool,
    /// An integer whose sign depends on the operation, as most of a compiler's do.
    Signless,
    /// A two's complement integer.
    Signed,
    /// An unsigned integer.
    Unsigned,
    /// A real floating-point number, of any format.
    Float,
    /// Two floats: the real part, then the imaginary.
    Complex,
}

const OPAQUE: u32 = 0x00;
const SIGNLESS: u32 = 0x10;
const SIGNED: u32 = 0x11;
const UNSIGNED: u32 = 0x12;
const BOOL: u32 = 0x13;
const IEEE: u32 = 0x21;
const BRAIN: u32 = 0x22;
const COMPLEX: u32 = 0x23;
const E5M2: u32 = 0x24;
const E4M3_FN: u32 = 0x25;
const E5M2_FNUZ: u32 = 0x26;
const E4M3_FNUZ: u32 = 0x27;
const E8M0_FNU: u32 = 0x28;

/// Types with a name of their own.
const NAMES: [(&str, ElementType); 8] = [
    ("i1", ElementType::BOOL),
    ("complex<f32>", ElementType::COMPLEX64),
    ("complex<f64>", ElementType::COMPLEX128),
    ("f8E5M2", ElementType::new(E5M2, 8)),
    ("f8E4M3FN", ElementType::new(E4M3_FN, 8)),
    ("f8E5M2FNUZ", ElementType::new(E5M2_FNUZ, 8)),
    ("f8E4M3FNUZ", ElementType::new(E4M3_FNUZ, 8)),
    ("f8E8M0FNU", ElementType::new(E8M0_FNU, 8)),
];

/// Formats whose types are named by a prefix and a width.
const PREFIXES: [(&str, u32); 7] = [
    ("i", SIGNLESS),
    ("si", SIGNED),
    ("ui", UNSIGNED),
    ("f", IEEE),
    ("bf", BRAIN),
    ("cf", COMPLEX),
    ("*", OPAQUE),
];

/// A Rust type that can be the element of a [`Tensor`](crate::Tensor).
pub trait Element: bytemuck::Pod {
    /// The element type of a tensor made from this type.
    const TYPE: ElementType;
}

macro_rules! elements {
    ($($name:ident: $ty:ident, $format:expr;)*) => {$(
        impl ElementType {
            #[doc = concat!("The type of `", stringify!($ty), "`.")]
            pub const $name: Self = Self::new($format, size_of::<$ty>() as u8 * 8);
        }

        impl Element for $ty {
            const TYPE: ElementType = ElementType::$name;
        }
    )*};
}

elements! {
    I8: i8, SIGNLESS;
    I16: i16, SIGNLESS;
    I32: i32, SIGNLESS;
    I64: i64, SIGNLESS;
    U8: u8, UNSIGNED;
    U16: u16, UNSIGNED;
    U32: u32, UNSIGNED;
    U64: u64, UNSIGNED;
    F16: f16, IEEE;
    BF16: bf16, BRAIN;
    F32: f32, IEEE;
    F64: f64, IEEE;
}

impl ElementType {
    /// A boolean, stored in a byte.
    pub const BOOL: Self = Self::new(BOOL, 8);
    /// A pair of `f32`.
    pub const COMPLEX64: Self = Self::new(COMPLEX, 64);
    /// A pair of `f64`.
    pub const COMPLEX128: Self = Self::new(COMPLEX, 128);

    const fn new(format: u32, bits: u8) -> Self {
        Self(format << 24 | bits as u32)
    }

    fn format(self) -> u32 {
        self.0 >> 24
    }

    /// How to read an element.
    pub fn kind(self) -> ElementKind {
        match self.format() {
            BOOL => ElementKind::Bool,
            SIGNLESS => ElementKind::Signless,
            SIGNED => ElementKind::Signed,
            UNSIGNED => ElementKind::Unsigned,
            IEEE | BRAIN | E5M2..=E8M0_FNU => ElementKind::Float,
            COMPLEX => ElementKind::Complex,
            _ => ElementKind::Opaque,
        }
    }

    /// The bits that an element takes in memory.
    pub fn bits(self) -> usize {
        usize::from(self.0 as u8)
    }

    /// The bytes that a tensor of this shape takes. Elements of under a byte are packed.
    ///
    /// # Errors
    ///
    /// `OutOfRange` if the size overflows.
    pub fn byte_len(self, shape: &[usize]) -> Result<usize> {
        if shape.contains(&0) {
            return Ok(0);
        }
        let bits = shape.iter().try_fold(self.bits(), |bits, &dim| bits.checked_mul(dim));
        let bits = bits.ok_or_else(|| error!(OutOfRange, "the shape {shape:?} is too large"))?;
        Ok(bits.div_ceil(8))
    }

    /// Whether one may stand for the other: they are equal, or integers of one width.
    pub fn matches(self, other: Self) -> bool {
        let is_integer = |ty: Self| matches!(ty.format(), SIGNLESS..=BOOL);
        self == other || is_integer(self) && is_integer(other) && self.bits() == other.bits()
    }

    /// The value of one little-endian `element`, if this is a real floating-point type.
    pub fn to_f64(self, element: &[u8]) -> Option<f64> {
        if element.len() * 8 != self.bits() {
            return None;
        }
        let bits = little_endian(element);
        Some(match (self.format(), self.bits()) {
            (IEEE, 64) => f64::from_bits(bits),
            (IEEE, 32) => f32::from_bits(bits as u32).into(),
            (IEEE, 16) => f16::from_bits(bits as u16).into(),
            (BRAIN, 16) => bf16::from_bits(bits as u16).into(),
            (E5M2, 8) => f16::from_bits((bits as u16) << 8).into(),
            (E4M3_FN, 8) if bits & 0x7f == 0x7f => f64::NAN,
            (E5M2_FNUZ | E4M3_FNUZ, 8) if bits == 0x80 => f64::NAN,
            (E8M0_FNU, 8) if bits == 0xff => f64::NAN,
            (E4M3_FN, 8) => finite_f8(bits as i32, 3, 7),
            (E5M2_FNUZ, 8) => finite_f8(bits as i32, 2, 16),
            (E4M3_FNUZ, 8) => finite_f8(bits as i32, 3, 8),
            (E8M0_FNU, 8) => libm::ldexp(1.0, bits as i32 - 127),
            _ => return None,
        })
    }
}

fn finite_f8(byte: i32, fraction_bits: i32, bias: i32) -> f64 {
    let (exponent, fraction) = ((byte & 0x7f) >> fraction_bits, byte % (1 << fraction_bits));
    let significand = i32::from(exponent > 0) << fraction_bits | fraction;
    let magnitude = libm::ldexp(significand.into(), exponent.max(1) - bias - fraction_bits);
    if byte < 0x80 { magnitude } else { -magnitude }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((name, _)) = NAMES.iter().find(|(_, ty)| ty == self) {
            return f.write_str(name);
        }
        let prefix = PREFIXES.iter().find(|&&(_, format)| format == self.format());
        write!(f, "{}{}", prefix.map_or("*", |(prefix, _)| prefix), self.bits())
    }
}

impl fmt::Debug for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for ElementType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let named = NAMES.iter().find(|(known, _)| *known == name).map(|&(_, ty)| ty);
        let prefixed = PREFIXES.iter().find_map(|&(prefix, format)| {
            let bits: std::num::NonZeroU8 = name.strip_prefix(prefix)?.parse().ok()?;
            Some(Self::new(format, bits.get()))
        });
        named.or(prefixed).ok_or_else(|| {
            error!(InvalidArgument, "{name:?} is not an element type, such as f32, i64, ui8 or i1")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_to_irees_codes_and_print_back() {
        let codes = [
            ("f32", 0x2100_0020),
            ("i1", 0x1300_0008),
            ("i4", 0x1000_0004),
            ("si16", 0x1100_0010),
            ("ui64", 0x1200_0040),
            ("bf16", 0x2200_0010),
            ("complex<f32>", 0x2300_0040),
            ("f8E4M3FN", 0x2500_0008),
            ("*8", 8),
        ];
        for (name, code) in codes {
            assert_eq!(name.parse(), Ok(ElementType(code)));
            assert_eq!(ElementType(code).to_string(), name);
        }
        for name in ["", "f", "f0", "i256", "float32"] {
            assert!(name.parse::<ElementType>().is_err(), "{name}");
        }
    }

    #[test]
    fn eight_bit_floats_have_their_published_extremes() {
        // The type, its largest value with the byte for it, its smallest above zero, and a NaN.
        let formats = [
            ("f8E5M2", 0x7b, 57344.0, -16, 0x7e),
            ("f8E4M3FN", 0x7e, 448.0, -9, 0xff),
            ("f8E5M2FNUZ", 0x7f, 57344.0, -17, 0x80),
            ("f8E4M3FNUZ", 0x7f, 240.0, -10, 0x80),
        ];
        for (name, max_byte, max, min_exponent, nan) in formats {
            let value = |byte| name.parse::<ElementType>().unwrap().to_f64(&[byte]).unwrap();
            assert_eq!([value(max_byte), value(max_byte | 0x80)], [max, -max], "{name}");
            assert_eq!(value(1), 2f64.powi(min_exponent), "{name}");
            assert!(value(nan).is_nan(), "{name}");
        }
    }

    #[test]
    fn sizes_pack_small_elements_and_refuse_overflow() {
        assert_eq!(ElementType(0x1000_0004).byte_len(&[3, 3]), Ok(5));
        assert_eq!(ElementType::F32.byte_len(&[]), Ok(4));
        assert_eq!(ElementType::F32.byte_len(&[usize::MAX, 0]), Ok(0));
        assert!(ElementType::F32.byte_len(&[usize::MAX / 2]).is_err());
    }
}
