//! One named array in a file.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hal_core::{Error, Result, ensure, error};

use crate::DataType;
use crate::limits::shorten;
use crate::source::Source;

/// A named array in a file: what it is, and where its bytes are.
///
/// It prints as its name, type and shape: `bias: F32 [384]`.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) name: Arc<str>,
    tied_to: Option<Arc<str>>,
    pub(crate) layout: Option<Layout>,
    size: u64,
    pub(crate) source: Arc<Source>,
    pub(crate) contents: Contents,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Layout {
    pub(crate) data_type: DataType,
    pub(crate) shape: Arc<[usize]>,
}

impl Layout {
    pub(crate) fn new(data_type: DataType, shape: Vec<usize>) -> Self {
        Self { data_type, shape: shape.into() }
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum Contents {
    /// In the source, from this offset.
    At(u64),
    /// A pattern that repeats, and is not empty.
    Splat(Vec<u8>),
}

impl Tensor {
    /// Fails unless `source` holds the contents.
    pub(crate) fn new(
        source: &Arc<Source>,
        name: &str,
        layout: Option<Layout>,
        size: u64,
        contents: Contents,
    ) -> Result<Self> {
        if let Contents::At(offset) = contents {
            source.check_holds(offset, size)?;
        }
        Ok(Self {
            name: name.into(),
            tied_to: None,
            layout,
            size,
            source: source.clone(),
            contents,
        })
    }

    /// The same tensor under another `name`.
    pub(crate) fn tie(&self, name: &str) -> Self {
        Self { name: name.into(), tied_to: Some(self.name.clone()), ..self.clone() }
    }

    /// Its name in the file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// If it is a tied weight, the name under which the file stores its bytes.
    pub fn tied_to(&self) -> Option<&str> {
        self.tied_to.as_deref()
    }

    /// The type of its elements. A [part](Self::part) has none, and an `.irpa` entry may have none.
    pub fn data_type(&self) -> Option<DataType> {
        self.layout.as_ref().map(|layout| layout.data_type)
    }

    /// Its length along each axis, outermost first, in GGUF too. It is known when its type is.
    pub fn shape(&self) -> Option<&[usize]> {
        self.layout.as_ref().map(|layout| &layout.shape[..])
    }

    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The file that holds it, unless it came [from memory](crate::Weights::from_bytes).
    pub fn path(&self) -> Option<&Path> {
        self.source.file().map(|file| &*file.path)
    }

    /// The pattern that fills it, if the file stores that instead of its contents.
    pub fn splat(&self) -> Option<&[u8]> {
        match &self.contents {
            Contents::Splat(pattern) => Some(pattern),
            Contents::At(_) => None,
        }
    }

    /// Some of its bytes, such as one rank's rows, as a tensor of the same name with no type.
    ///
    /// # Errors
    ///
    /// `OutOfRange`, if the bytes are not all within it.
    pub fn part(&self, bytes: Range<u64>) -> Result<Self> {
        let Range { start, end } = bytes;
        let size = self.size;
        if start > end || end > size {
            return Err(
                self.locate(error!(OutOfRange, "bytes {bytes:?} are not within its {size}"))
            );
        }
        let contents = match &self.contents {
            Contents::At(offset) => Contents::At(offset + start),
            Contents::Splat(pattern) => Contents::Splat(rotated(pattern, start)),
        };
        Ok(Self { layout: None, size: end - start, contents, ..self.clone() })
    }

    /// Copies its bytes to the host.
    ///
    /// # Errors
    ///
    /// `InvalidArgument`, if `bytes` is not of its size; or the file has changed or cannot be read.
    pub fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        self.check_size(bytes.len()).map_err(|cause| self.locate(cause))?;
        self.read_at(0, bytes)
    }

    /// Fills `bytes` from its byte `start` on. The caller checks the range.
    pub(crate) fn read_at(&self, start: u64, bytes: &mut [u8]) -> Result<()> {
        match &self.contents {
            Contents::At(offset) => {
                self.source.read_into(offset + start, bytes).map_err(|cause| self.locate(cause))
            }
            Contents::Splat(pattern) => {
                let run = rotated(pattern, start).repeat(256);
                for part in bytes.chunks_mut(run.len()) {
                    part.copy_from_slice(&run[..part.len()]);
                }
                Ok(())
            }
        }
    }

    /// Whether the two are the same bytes of the same file.
    pub(crate) fn has_same_bytes(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.source, &other.source)
            && (self.size, &self.contents) == (other.size, &other.contents)
    }

    pub(crate) fn check_size(&self, target_len: usize) -> Result<()> {
        let size = self.size;
        ensure!(
            size == target_len as u64,
            InvalidArgument,
            "it has {size} bytes, but its target has {target_len}"
        );
        Ok(())
    }

    /// Names the file and the tensor in `error`.
    pub(crate) fn locate(&self, error: Error) -> Error {
        let error = in_tensor(&self.name)(error);
        match self.path() {
            Some(path) => error.context(path.display()),
            None => error,
        }
    }
}

/// Names a tensor in an error.
pub(crate) fn in_tensor(name: &str) -> impl FnOnce(Error) -> Error {
    move |error| error.context(format_args!("tensor {:?}", shorten(name)))
}

/// A repeating `pattern` as it is seen from byte `start`.
fn rotated(pattern: &[u8], start: u64) -> Vec<u8> {
    let (before, after) = pattern.split_at((start % pattern.len() as u64) as usize);
    [after, before].concat()
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.layout {
            Some(Layout { data_type, shape }) => write!(f, "{}: {data_type} {shape:?}", self.name),
            None => write!(f, "{}: {} bytes", self.name, self.size),
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({self})")
    }
}
