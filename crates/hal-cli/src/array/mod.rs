//! Arrays on the host: what the command line's inputs are parsed to and its results are read into.

pub(crate) mod compare;
pub(crate) mod npy;
pub(crate) mod text;

use std::fmt;
use std::io::Read;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use hal_vm::{ElementKind, ElementType};

/// NumPy's own limit.
const MAX_RANK: usize = 64;

/// A dense, row-major, little-endian array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Array {
    pub(crate) ty: ArrayType,
    pub(crate) bytes: Vec<u8>,
}

/// A reader that knows how many bytes it has left.
pub(crate) trait Source: Read {
    fn left(&self) -> u64;
}

impl Source for &[u8] {
    fn left(&self) -> u64 {
        self.len() as u64
    }
}

impl Array {
    /// An array full of zeros, or an error where the host has no room for it.
    pub(crate) fn zeroed(ty: ArrayType) -> Result<Self> {
        let size = ty.byte_len()?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).map_err(|_| anyhow!("no memory for {ty} ({size} bytes)"))?;
        bytes.resize(size, 0);
        Ok(Self { ty, bytes })
    }

    /// Consumes one array's worth of `data`.
    pub(crate) fn take(ty: ArrayType, data: &mut impl Source) -> Result<Self> {
        let size = ty.byte_len()?;
        let left = data.left();
        ensure!(
            size as u64 <= left,
            "it is truncated: {ty} takes {size} bytes, but {left} are left"
        );
        let mut array = Self::zeroed(ty)?;
        data.read_exact(&mut array.bytes)?;
        Ok(array)
    }
}

/// A shape and an element type, written `2x3xf32`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ArrayType {
    pub(crate) shape: Vec<usize>,
    pub(crate) element: ElementType,
}

impl ArrayType {
    fn byte_len(&self) -> Result<usize> {
        let rank = self.shape.len();
        ensure!(rank <= MAX_RANK, "{rank} dimensions are more than the limit of {MAX_RANK}");
        Ok(self.element.byte_len(&self.shape)?)
    }

    /// The bytes that one element takes, or `None` where elements are packed into bytes.
    pub(crate) fn element_size(&self) -> Option<usize> {
        let bits = self.element.bits();
        (bits > 0 && bits.is_multiple_of(8)).then_some(bits / 8)
    }

    /// The type of the numbers in an element, and how many it has: two if it is complex.
    fn components(&self) -> (ElementType, usize) {
        match (self.element.kind(), self.element.bits()) {
            (ElementKind::Complex, 64) => (ElementType::F32, 2),
            (ElementKind::Complex, 128) => (ElementType::F64, 2),
            _ => (self.element, 1),
        }
    }
}

impl FromStr for ArrayType {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut shape, mut rest) = (Vec::new(), text.trim());
        while rest.starts_with(|c: char| c.is_ascii_digit() || c == '-' || c == '?') {
            let split = rest.split_once('x');
            let (size, tail) = split.context("expected a shape and a type, as in 2x3xf32=1")?;
            shape.push(size.parse().map_err(|_| anyhow!("{size:?} is not a dimension's size"))?);
            rest = tail;
        }
        Ok(Self { shape, element: rest.parse()? })
    }
}

impl fmt::Display for ArrayType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shape.iter().try_for_each(|size| write!(f, "{size}x"))?;
        self.element.fmt(f)
    }
}
