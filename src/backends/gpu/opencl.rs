//! The OpenCL back end. The OpenCL library is loaded at run time.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    ptr,
    sync::{Arc, LazyLock, Mutex},
};

use opencl3::{
    command_queue::{CommandQueue, enqueue_write_buffer},
    context::Context,
    device::{
        CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, CL_FP_DENORM,
        Device,
    },
    error_codes::*,
    event::{CL_COMPLETE, Event},
    kernel::{Kernel, set_kernel_arg},
    memory::{Buffer, CL_MEM_READ_WRITE, ClMem},
    platform::get_platforms,
    program::Program,
    types::{CL_BLOCKING, CL_NON_BLOCKING},
};

use super::{
    Gpu,
    driver::{DeviceProperties, Driver, Object, Stream, THREADS, own},
    refuse_after_fork,
};
use crate::{
    base::{Error, Result, ensure, error, lock},
    table::Setup,
};

/// An upload up to this size is copied to a staging buffer, so that the caller need not wait for the queue.
const MAX_STAGED_BYTES: usize = 1 << 20;
const MAX_STAGED_UPLOADS: usize = 64;

/// All devices, GPUs first. They are listed only once, since some drivers report no devices to threads that query
/// concurrently.
static DEVICES: LazyLock<Result<Vec<Device>, ClError>> = LazyLock::new(|| {
    refuse_after_fork().map_err(|_| ClError(CL_DEVICE_NOT_AVAILABLE))?;
    let ids = get_platforms()?
        .into_iter()
        .flat_map(|it| it.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    let (gpus, others): (Vec<_>, Vec<_>) = ids.map(Device::new).partition(is_gpu);
    Ok([gpus, others].concat())
});

pub fn open(setup: &Setup) -> Result<Gpu> {
    Gpu::open("opencl", setup, connect)
}

pub fn count() -> usize {
    DEVICES.as_ref().map_or(0, Vec::len)
}

/// Whether the first device is a real GPU. An OpenCL device that runs on the CPU is slower than the `cpu` kernel table.
pub fn has_gpu() -> bool {
    DEVICES.as_ref().is_ok_and(|devices| devices.first().is_some_and(is_gpu))
}

fn is_gpu(device: &Device) -> bool {
    device.dev_type().is_ok_and(|kind| kind & CL_DEVICE_TYPE_GPU != 0)
}

pub(super) fn connect(ordinal: usize) -> Result<Arc<dyn Driver>> {
    let devices = match &*DEVICES {
        Err(ClError(DLOPEN_RUNTIME_LOAD_FAILED)) => {
            return Err(error!(
                Device,
                "the OpenCL library is missing: install your vendor's OpenCL driver"
            ));
        }
        devices => devices.as_deref().unwrap_or_default(),
    };
    ensure!(
        !devices.is_empty(),
        Device,
        "OpenCL has no device: install your vendor's OpenCL driver"
    );
    let last = devices.len() - 1;
    let device = devices
        .get(ordinal)
        .ok_or_else(|| error!(Device, "the last OpenCL device is opencl:{last}"))?;
    let (name, threads) =
        (device.name().map_err(failed)?, device.max_work_group_size().map_err(failed)?);
    ensure!(
        threads >= THREADS,
        Device,
        "{name} supports work-groups of at most {threads} threads, but the kernels need {THREADS}"
    );
    let floats = device.single_fp_config().map_err(failed)?;
    let rounds_correctly = floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0;
    let lacks = [
        (floats & CL_FP_DENORM == 0).then_some("may flush f32 subnormals to zero"),
        (!rounds_correctly).then_some("f32 division and square roots are not exactly rounded"),
    ];
    let bytes = |size: u64| usize::try_from(size).unwrap_or(usize::MAX);
    Ok(Arc::new(OpenCl {
        device: *device,
        properties: DeviceProperties {
            name,
            remarks: lacks.into_iter().flatten().map(String::from).collect(),
            memory: bytes(device.global_mem_size().map_err(failed)?),
            largest_allocation: bytes(device.max_mem_alloc_size().map_err(failed)?),
            has_f64: device.double_fp_config().is_ok_and(|config| config != 0),
            has_blas: false,
            // Our tiled kernel takes any dtype.
            has_bf16: true,
            argument_bytes: 1024,
            has_pointers_in_structs: false,
            prelude: include_str!("source/opencl.cl"),
        },
        context: Context::from_device(device).map_err(failed)?,
        options: if rounds_correctly { "-w -cl-fp32-correctly-rounded-divide-sqrt" } else { "-w" },
    }))
}

fn failed(error: ClError) -> Error {
    match error.0 {
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_INVALID_BUFFER_SIZE | CL_OUT_OF_HOST_MEMORY => {
            error!(
                OutOfMemory,
                "the device is out of memory ({error}): drop or `evict` some blobs, or use smaller ones"
            )
        }
        _ => error!(Device, "OpenCL failed with {error}"),
    }
}

struct OpenCl {
    device: Device,
    properties: DeviceProperties,
    context: Context,
    options: &'static str,
}

/// A kernel object stores its arguments, so only one thread at a time may set them and launch it.
type SharedKernel = Mutex<Kernel>;

impl Driver for OpenCl {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn allocate(&self, bytes: usize) -> Result<Box<Object>> {
        // SAFETY: no host pointer is passed.
        let buffer = unsafe {
            Buffer::<u8>::create(&self.context, CL_MEM_READ_WRITE, bytes, ptr::null_mut())
        };
        Ok(Box::new(buffer.map_err(failed)?))
    }

    fn compile(&self, source: &str) -> Result<Arc<Object>> {
        let program = Program::create_and_build_from_source(&self.context, source, self.options);
        let program = program.map_err(|log| {
            error!(Device, "a kernel does not compile; try a newer driver: {log}")
        })?;
        let kernel = Kernel::create(&program, "run").map_err(failed)?;
        // A kernel that needs many registers may be limited to a smaller work-group than the device's maximum.
        let threads = kernel.get_work_group_size(self.device.id()).map_err(failed)?;
        ensure!(
            threads >= THREADS,
            Device,
            "{} limits a kernel to work-groups of {threads} threads, but the kernel needs {THREADS}: use another device",
            self.properties.name
        );
        Ok(Arc::new(SharedKernel::new(kernel)))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        #[allow(deprecated, reason = "its successor needs OpenCL 2")]
        let queue = CommandQueue::create_default(&self.context, 0).map_err(failed)?;
        Ok(Arc::new(InOrder { queue, staged: Mutex::default() }))
    }
}

struct InOrder {
    queue: CommandQueue,
    /// Uploads that may still be in flight, oldest first, each with the bytes that it reads.
    staged: Mutex<VecDeque<(Event, Box<[u8]>)>>,
}

impl Stream for InOrder {
    fn clear(&self, memory: &Object, bytes: usize) -> Result<()> {
        let (buffer, pattern) = (own::<Buffer<u8>>(memory)?.get(), ptr::from_ref(&0u8).cast());
        // SAFETY: the pattern is one byte, which is copied before the call returns. OpenCL checks the range.
        let event = unsafe {
            opencl3::command_queue::enqueue_fill_buffer(
                self.queue.get(),
                buffer,
                pattern,
                1,
                0,
                bytes,
                0,
                ptr::null(),
            )
        };
        event.map(Event::new).map(drop).map_err(|code| failed(ClError(code)))
    }

    fn upload(&self, bytes: &[u8], to: &Object) -> Result<()> {
        let (mut staged, to) = (lock(&self.staged), own::<Buffer<u8>>(to)?.get());
        while let Some((event, _)) = staged.front() {
            let is_done = event.command_execution_status().map_err(failed)?.0 <= CL_COMPLETE;
            if !is_done && staged.len() < MAX_STAGED_UPLOADS {
                break;
            }
            event.wait().map_err(failed)?;
            staged.pop_front();
        }
        let copy = (bytes.len() <= MAX_STAGED_BYTES).then(|| Box::<[u8]>::from(bytes));
        let (from, blocking) =
            copy.as_deref().map_or((bytes, CL_BLOCKING), |copy| (copy, CL_NON_BLOCKING));
        // SAFETY: the call blocks, or the bytes are kept until its event is done. OpenCL checks the range.
        let event = unsafe {
            enqueue_write_buffer(
                self.queue.get(),
                to,
                blocking,
                0,
                from.len(),
                from.as_ptr().cast(),
                0,
                ptr::null(),
            )
        };
        let event = Event::new(event.map_err(|code| failed(ClError(code)))?);
        staged.extend(copy.map(|copy| (event, copy)));
        Ok(())
    }

    fn download(&self, from: &Object, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the call blocks until `bytes` is filled. OpenCL checks the range.
        unsafe { self.queue.enqueue_read_buffer(own(from)?, CL_BLOCKING, 0, bytes, &[]) }
            .map(drop)
            .map_err(failed)
    }

    fn launch(
        &self,
        kernel: Arc<Object>,
        groups: u32,
        buffers: &[&Object],
        words: &[u64],
    ) -> Result<()> {
        let (kernel, threads) = (lock(own::<SharedKernel>(&*kernel)?), groups as usize * THREADS);
        // SAFETY: these are the arguments of `source/entry.cl`, and the front end has checked that
        // the axes in the words stay within the buffers.
        unsafe {
            for (index, &buffer) in (0..).zip(buffers) {
                kernel.set_arg(index, &own::<Buffer<u8>>(buffer)?.get()).map_err(failed)?;
            }
            set_kernel_arg(
                kernel.get(),
                buffers.len() as u32,
                size_of_val(words),
                words.as_ptr().cast(),
            )
            .map_err(|code| failed(ClError(code)))?;
            self.queue
                .enqueue_nd_range_kernel(kernel.get(), 1, ptr::null(), &threads, &THREADS, &[])
                .map_err(failed)?;
        }
        self.queue.flush().map_err(failed)
    }

    fn record(&self) -> Result<Box<Object>> {
        // SAFETY: the wait list is empty.
        let marker = unsafe { self.queue.enqueue_marker_with_wait_list(&[]) }.map_err(failed)?;
        // Another queue may wait for an event only after the event's own queue has been flushed.
        self.queue.flush().map_err(failed)?;
        Ok(Box::new(marker))
    }

    fn wait_for(&self, event: &Object) -> Result<()> {
        let event = own::<Event>(event)?;
        // SAFETY: the event is alive during the call, and OpenCL retains it for the barrier.
        unsafe { self.queue.enqueue_barrier_with_wait_list(&[event.get()]) }
            .map(drop)
            .map_err(failed)
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.finish().map_err(failed)
    }
}

impl Drop for InOrder {
    fn drop(&mut self) {
        // The staged bytes must outlive their uploads.
        let _ = refuse_after_fork().and_then(|()| self.synchronize());
    }
}
