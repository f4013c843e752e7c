//! `hal.buffer_view.*`: buffers with a shape and an element type.

use std::fmt;
use std::sync::Arc;

use hal_core::{Pod, Result, ensure, error};
use smallvec::SmallVec;

use super::{Memory, Runtime};
use crate::bytes::little_endian;
use crate::vm::{Args, Slot, objects};
use crate::{ElementKind, ElementType};

const DENSE_ROW_MAJOR: u32 = 1;

#[derive(Debug)]
pub(crate) struct View {
    pub(crate) memory: Arc<Memory>,
    pub(crate) element: ElementType,
    pub(crate) shape: Shape,
}

type Shape = SmallVec<[usize; 4]>;

objects!(View => "hal.buffer_view");

impl View {
    /// The elements, without any padding that follows them in the buffer.
    pub(crate) fn download<T: Pod>(&self) -> Result<Vec<T>> {
        self.memory.slice(0, self.element.byte_len(&self.shape)? as u64)?.download()
    }

    /// Splits downloaded `bytes` into elements, or into bytes if those hold several.
    pub(super) fn elements<'a>(&self, bytes: &'a [u8]) -> std::slice::Chunks<'a, u8> {
        bytes.chunks((self.element.bits() / 8).max(1))
    }

    /// One of the [elements](Self::elements), for people.
    pub(super) fn show(&self, element: &[u8]) -> String {
        let unused = 64usize.saturating_sub(8 * element.len());
        match (self.element.to_f64(element), self.element.kind()) {
            (Some(value), _) if element.len() < 8 => (value as f32).to_string(),
            (Some(value), _) => value.to_string(),
            _ if self.element.bits() != 8 * element.len() => format!("{element:02x?}"),
            (_, ElementKind::Signless | ElementKind::Signed) => {
                (little_endian(element).cast_signed() << unused >> unused).to_string()
            }
            (_, ElementKind::Unsigned | ElementKind::Bool) => little_endian(element).to_string(),
            _ => format!("{element:02x?}"),
        }
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&type_name(&self.shape, self.element))
    }
}

fn type_name(shape: &[usize], element: ElementType) -> String {
    shape.iter().map(|dim| format!("{dim}x")).chain([element.to_string()]).collect()
}

fn dims(args: Args<'_>, position: usize) -> impl Iterator<Item = usize> {
    args.repeated(position, 1).0.map(|dim| dim.scalar::<u64>(0) as usize)
}

fn view(args: Args<'_>) -> Result<&View> {
    args.object(0).map_err(|_| {
        let found = args.reference(0).as_ref().map_or("null", |object| object.type_name());
        error!(InvalidArgument, "expected a tensor, not {found}")
    })
}

pub(super) fn create(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let encoding: u32 = args.scalar(4);
    ensure!(
        encoding <= DENSE_ROW_MAJOR,
        Unsupported,
        "a tensor has encoding {encoding}, not dense"
    );
    let memory = Memory::argument(args, 0)?.subspan(args.scalar(1), args.scalar(2))?;
    let view =
        View { memory, element: ElementType(args.scalar(3)), shape: dims(args, 5).collect() };
    let wanted = view.element.byte_len(&view.shape)?;
    let len = view.memory.buffer.len();
    ensure!(
        wanted <= len,
        OutOfRange,
        "the module makes a {view} tensor of {wanted} bytes, but its buffer has {len}"
    );
    Ok(Slot::object(view))
}

pub(super) fn assert(_: &mut Runtime, args: Args<'_>) -> Result<()> {
    let (view, element) = (view(args)?, ElementType(args.scalar(2)));
    let type_matches = view.element.matches(element) || view.element.kind() == ElementKind::Opaque;
    ensure!(
        type_matches && dims(args, 4).eq(view.shape.iter().copied()),
        InvalidArgument,
        "{} must be {}, not {view}",
        Some(args.text(1)?).filter(|name| name != "tensor").unwrap_or("an input".into()),
        type_name(&dims(args, 4).collect::<Shape>(), element)
    );
    Ok(())
}

pub(super) fn buffer(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Ok(Slot::Ref(Some(view(args)?.memory.clone())))
}

pub(super) fn element_type(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Ok(Slot::scalar(view(args)?.element.0))
}

pub(super) fn encoding_type(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    view(args).map(|_| Slot::scalar(DENSE_ROW_MAJOR))
}

pub(super) fn rank(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    Ok(Slot::Bits(view(args)?.shape.len() as u64))
}

pub(super) fn dim(_: &mut Runtime, args: Args<'_>) -> Result<Slot> {
    let (view, axis) = (view(args)?, args.scalar::<u32>(1) as usize);
    let too_few =
        || error!(InvalidArgument, "an input needs at least {} dimensions, not {view}", axis + 1);
    Ok(Slot::Bits(*view.shape.get(axis).ok_or_else(too_few)? as u64))
}

/// Prints tensors, as the compiler's tracing options ask.
pub(super) fn trace(runtime: &mut Runtime, args: Args<'_>) -> Result<()> {
    runtime.schedule.synchronize()?;
    eprintln!("=== {} ===", args.text(0)?.escape_debug());
    for tensor in args.repeated(1, 1).0 {
        let view = view(tensor)?;
        let elements: Vec<_> = view.elements(&view.download()?).map(|it| view.show(it)).collect();
        eprintln!("{view}={}", elements.join(" "));
    }
    Ok(())
}
