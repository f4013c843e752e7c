//! DLPack, against a producer and a consumer that know only the C layout.
#![cfg(all(feature = "dlpack", target_pointer_width = "64", not(loom)))]

use std::ptr::NonNull;
use std::sync::Arc;

use hal_core::dlpack::{DataType, DlpackPlace, ManagedTensor, Tensor};
use hal_core::{ErrorKind, MemoryKind, Result};

/// `DLManagedTensorVersioned`, then what our producer keeps with it.
#[repr(C)]
struct Foreign {
    header: Header,
    dimensions: [[i64; 3]; 2],
    items: [f32; 7],
    _alive: Arc<()>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    version: [u32; 2],
    context: usize,
    deleter: unsafe extern "C" fn(*mut Foreign),
    flags: u64,
    data: *mut f32,
    device: [i32; 2],
    rank: i32,
    data_type: [u8; 4],
    shape: *const [i64; 3],
    strides: *const [i64; 3],
    byte_offset: u64,
}

/// Imports a 2x1x3 tensor of 1 to 6 after `change`. The `Arc` is shared until it is deleted.
fn import(change: fn(&mut Foreign)) -> (Result<Tensor>, Arc<()>) {
    unsafe extern "C" fn deleter(foreign: *mut Foreign) {
        // SAFETY: it came from a box, and is deleted once.
        drop(unsafe { Box::from_raw(foreign) });
    }
    let (alive, foreign) = (Arc::new(()), Box::into_raw(Box::<Foreign>::new_uninit()));
    let foreign = foreign.cast::<Foreign>();
    // SAFETY: the box is ours and is filled in here, with pointers into itself.
    let tensor = unsafe {
        let header = Header {
            version: [1, 3],
            context: 0,
            deleter,
            flags: 0,
            data: (&raw mut (*foreign).items).cast(),
            device: [1, 0],
            rank: 3,
            data_type: [2, 32, 1, 0],
            shape: &raw const (*foreign).dimensions[0],
            strides: &raw const (*foreign).dimensions[1],
            byte_offset: 4,
        };
        let (dimensions, items) = ([[2, 1, 3], [3, 99, 1]], std::array::from_fn(|i| i as f32));
        let mut value = Foreign { header, dimensions, items, _alive: alive.clone() };
        change(&mut value);
        foreign.write(value);
        Tensor::import(&cpu_hal::open("cpu").unwrap(), NonNull::new_unchecked(foreign).cast())
    };
    (tensor, alive)
}

#[test]
fn an_import_is_deleted_with_its_last_buffer() -> Result<()> {
    for change in [|_| {}, |it| it.header.strides = std::ptr::null()] as [fn(&mut Foreign); 2] {
        let (tensor, alive) = import(change);
        let tensor = tensor?;
        assert_eq!((tensor.shape(), tensor.data_type()), (&[2, 1, 3][..], DataType::float(32)));
        let buffer = tensor.buffer().clone();
        drop(tensor);
        assert_eq!(*buffer.map::<f32>()?, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        assert_eq!(Arc::strong_count(&alive), 2);
        drop(buffer);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
    Ok(())
}

#[test]
fn scalars_and_empty_tensors_import() -> Result<()> {
    let scalar = import(|it| (it.header.rank, it.header.shape) = (0, std::ptr::null())).0?;
    assert_eq!(*scalar.buffer().map::<f32>()?, [1.0]);
    let empty = import(|it| (it.dimensions[0][0], it.header.data) = (0, std::ptr::null_mut())).0?;
    assert_eq!((empty.shape(), empty.buffer().len()), (&[0, 1, 3][..], 0));
    Ok(())
}

#[test]
fn a_read_only_tensor_can_be_read_but_not_written() -> Result<()> {
    let tensor = import(|it| it.header.flags = 1).0?;
    assert_eq!(tensor.buffer().download::<f32>()?[0], 1.0);
    assert!(tensor.buffer().upload(&[0f32; 6]).unwrap_err().to_string().contains("read-only"));
    Ok(())
}

#[test]
fn a_refused_import_says_why_and_is_deleted() {
    let refused = |change, cause| {
        let (tensor, alive) = import(change);
        let message = tensor.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
        assert_eq!(Arc::strong_count(&alive), 1, "{message}");
    };
    refused(|it| it.header.version = [2, 0], "DLPack 2.0");

    refused(|it| it.header.device = [2, 5], "device 5 of DLPack type 2");
    refused(|it| it.header.rank = -1, "not -1");
    refused(|it| it.header.shape = std::ptr::null(), "not a shape");
    refused(|it| it.header.data = std::ptr::null_mut(), "no data");
    refused(|it| it.header.data_type = [17, 4, 1, 0], "4 bits");
    refused(|it| it.dimensions[0][0] = -2, "not a shape");
    refused(|it| it.dimensions[0][0] = i64::MAX, "too large");
    refused(|it| it.dimensions[1] = [1, 1, 2], "contiguous");
}

#[test]
fn an_export_has_the_c_layout_and_keeps_its_memory() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let whole = device.allocate(304)?;
    let skewed = Tensor::new(whole.slice(4..8)?, DataType::float(32), &[1])?.export();
    assert!(skewed.unwrap_err().to_string().contains("aligned to 256 bytes"));
    let buffer = whole.slice(256..)?;
    drop(whole);
    let (address, brain) = (buffer.address()?, DataType::bfloat(16));
    let wrong = Tensor::new(buffer.clone(), brain, &[5, 5]).unwrap_err();
    assert_eq!(wrong.kind(), ErrorKind::InvalidArgument);
    let managed = Tensor::new(buffer, brain, &[2, 3, 4])?.export()?;

    // SAFETY: an export is valid until it is deleted.
    let (header, shape, strides) = unsafe {
        let header = managed.cast::<Header>().read();
        (header, *header.shape, *header.strides)
    };
    assert_eq!((header.version[0], header.flags, header.device), (1, 0, [1, 0]));
    assert_eq!((header.rank, header.data_type), (3, [4, 16, 1, 0]));
    assert_eq!((shape, strides), ([2, 3, 4], [12, 4, 1]));
    assert_eq!(header.data as u64 + header.byte_offset, address);

    assert_eq!(device.memory_stats(MemoryKind::Device).allocations, 1);
    // SAFETY: no consumer took it.
    unsafe { ManagedTensor::delete(managed) };
    assert_eq!(device.memory_stats(MemoryKind::Device).allocations, 0);
    Ok(())
}

#[test]
fn an_unversioned_tensor_has_the_c_layout_and_comes_back() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let buffer = device.upload(&[2u16, 3])?;
    let address = buffer.address()?;
    let managed = Tensor::new(buffer, DataType::uint(16), &[2])?.export_unversioned()?;
    // SAFETY: `DLManagedTensor` is eight words, which start with the data, the device and the rank.
    let words = unsafe { managed.cast::<[u64; 8]>().read() };
    assert_eq!([words[0], words[1], words[2] & 0xffff_ffff, words[5]], [address, 1, 1, 0]);

    // SAFETY: it is fresh, and its buffer has no other handle.
    let tensor = unsafe { Tensor::import_unversioned(&cpu_hal::open("cpu")?, managed) }?;
    assert_eq!((tensor.shape(), tensor.buffer().download::<u16>()?), (&[2][..], vec![2, 3]));
    assert_eq!(device.memory_stats(MemoryKind::Device).allocations, 1);
    drop(tensor);
    device.trim()?;
    assert_eq!(device.memory_stats(MemoryKind::Device).allocations, 0);
    Ok(())
}

#[test]
fn a_tensor_is_placed_only_where_it_can_be_reached() -> Result<()> {
    let tensor = Tensor::new(cpu_hal::open("cpu")?.allocate(4)?, DataType::int(32), &[])?;
    assert_eq!(tensor.clone().with_place(DlpackPlace::HOST)?.place()?, DlpackPlace::HOST);
    let refused = tensor.with_place(DlpackPlace { device_type: 2, ordinal: 0 }).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidArgument);
    Ok(())
}

#[test]
fn memory_that_is_lent_is_not_taken_away() -> Result<()> {
    let device = cpu_hal::open("cpu")?;
    let queue = device.queue(0);
    let (transient, ready) = queue.alloca(64).send()?;
    ready.wait()?;
    let growable = device.reserve(1 << 20)?;
    let lend = |buffer: &hal_core::Buffer| {
        Tensor::new(buffer.slice(..64)?, DataType::uint(8), &[64])?.export()
    };
    assert_eq!(lend(&growable).unwrap_err().kind(), ErrorKind::OutOfRange);
    growable.resize(64)?;
    let lent = [lend(&transient)?, lend(&growable)?];
    let used = || device.memory_stats(hal_core::MemoryKind::Device).allocations;
    let before = used();
    queue.dealloca(&transient).send()?.wait()?;
    drop(transient);
    assert_eq!(used(), before);
    let take_away = || [growable.resize(8), growable.sleep(hal_core::Contents::Keep)];
    for refused in take_away() {
        assert!(refused.unwrap_err().to_string().contains("lent through DLPack"));
    }
    // SAFETY: each is ours, and is deleted once.
    lent.into_iter().for_each(|managed| unsafe { ManagedTensor::delete(managed) });
    assert_eq!(used(), before - 1);
    take_away().into_iter().collect()
}
