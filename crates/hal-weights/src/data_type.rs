//! How a tensor's elements are stored.

use std::fmt;

use hal_core::{ElementInfo, ElementType, Result, ensure, error};

/// How a tensor's elements are stored. It prints by the name that files use: `BF16`, `Q4_K`.
///
/// Elements come in blocks of a whole number of bytes. A block of a plain type is one element; GGUF's
/// quantized types, which have no constants here, have up to 256 and their scales.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DataType {
    name: &'static str,
    block_elements: usize,
    block_bytes: usize,
}

macro_rules! data_types {
    ($($(#[$doc:meta])* $name:ident: $elements:literal in $bytes:literal, $numpy:literal;)*) => {
        impl DataType {
            $($(#[$doc])* pub const $name: Self = Self::new(stringify!($name), $elements, $bytes);)*

            /// Each constant, with the name that NumPy and PyTorch give it.
            const KNOWN: &[(Self, &str)] = &[$((Self::$name, $numpy)),*];
        }
    };
}

data_types! {
    /// A byte that is 0 or 1.
    BOOL: 1 in 1, "bool";
    /// `u8`.
    U8: 1 in 1, "uint8";
    /// `u16`.
    U16: 1 in 2, "uint16";
    /// `u32`.
    U32: 1 in 4, "uint32";
    /// `u64`.
    U64: 1 in 8, "uint64";
    /// `i8`.
    I8: 1 in 1, "int8";
    /// `i16`.
    I16: 1 in 2, "int16";
    /// `i32`.
    I32: 1 in 4, "int32";
    /// `i64`.
    I64: 1 in 8, "int64";
    /// A 4-bit float, two to a byte.
    F4: 2 in 1, "float4_e2m1fn";
    /// A 6-bit float with 2 bits of exponent, four to three bytes.
    F6_E2M3: 4 in 3, "float6_e2m3fn";
    /// A 6-bit float with 3 bits of exponent, four to three bytes.
    F6_E3M2: 4 in 3, "float6_e3m2fn";
    /// An 8-bit float with 4 bits of exponent and no infinities.
    F8_E4M3: 1 in 1, "float8_e4m3fn";
    /// An 8-bit float with 4 bits of exponent, and no infinities or negative zero.
    F8_E4M3FNUZ: 1 in 1, "float8_e4m3fnuz";
    /// An 8-bit float with 5 bits of exponent.
    F8_E5M2: 1 in 1, "float8_e5m2";
    /// An 8-bit float with 5 bits of exponent, and no infinities or negative zero.
    F8_E5M2FNUZ: 1 in 1, "float8_e5m2fnuz";
    /// An 8-bit power of two.
    F8_E8M0: 1 in 1, "float8_e8m0fnu";
    /// IEEE 754's 16-bit float.
    F16: 1 in 2, "float16";
    /// The top half of an `f32`.
    BF16: 1 in 2, "bfloat16";
    /// `f32`.
    F32: 1 in 4, "float32";
    /// `f64`.
    F64: 1 in 8, "float64";
    /// A pair of `f32`.
    C64: 1 in 8, "complex64";
    /// A pair of `f64`.
    C128: 1 in 16, "complex128";
}

impl DataType {
    pub(crate) const fn new(name: &'static str, block_elements: usize, block_bytes: usize) -> Self {
        Self { name, block_elements, block_bytes }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::KNOWN.iter().map(|&(known, _)| known).find(|known| known.name == name)
    }

    pub(crate) fn from_numpy_name(name: &str) -> Option<Self> {
        Self::KNOWN.iter().find(|&&(_, numpy)| numpy == name).map(|&(known, _)| known)
    }

    /// Its name in safetensors or GGUF, which agree where both have it.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// The elements in a block.
    pub fn block_elements(self) -> usize {
        self.block_elements
    }

    /// The bytes that a block takes.
    pub fn block_bytes(self) -> usize {
        self.block_bytes
    }

    /// The bytes that a tensor of this shape takes.
    pub(crate) fn size(self, shape: &[usize]) -> Result<u64> {
        if shape.contains(&0) {
            return Ok(0);
        }
        let too_large = || error!(OutOfRange, "its shape {shape:?} is too large");
        let elements = shape.iter().try_fold(1u64, |count, &len| count.checked_mul(len as u64));
        let elements = elements.ok_or_else(too_large)?;
        let block = self.block_elements as u64;
        ensure!(
            elements.is_multiple_of(block),
            InvalidArgument,
            "its shape {shape:?} is not a whole number of {self}'s blocks of {block}"
        );
        (elements / block).checked_mul(self.block_bytes as u64).ok_or_else(too_large)
    }
}

impl DataType {
    /// Whether an array of `element`s holds it. A number type must be the same number. Any other,
    /// such as a quantized one, takes a type of your own with the size of its block.
    pub fn is_stored_as(self, element: ElementInfo) -> bool {
        let numbers = [
            (Self::U8, ElementType::U8),
            (Self::U16, ElementType::U16),
            (Self::U32, ElementType::U32),
            (Self::U64, ElementType::U64),
            (Self::I8, ElementType::I8),
            (Self::I16, ElementType::I16),
            (Self::I32, ElementType::I32),
            (Self::I64, ElementType::I64),
            (Self::F16, ElementType::F16),
            (Self::BF16, ElementType::BF16),
            (Self::F32, ElementType::F32),
            (Self::F64, ElementType::F64),
        ];
        let number = numbers.into_iter().find_map(|(it, number)| (it == self).then_some(number));
        number == element.number() && self.block_bytes == element.size()
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl fmt::Debug for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
