//! The double's CUDA graphs. Captured work runs only when its graph is launched, with the arguments that it was
//! captured with.

use crate::{Driver, Object, Work, driver, export, fault};

const UPDATE_FAILURE: i32 = 910;
const THREAD_LOCAL: u32 = 1;

fn work(driver: &mut Driver, graph: usize) -> Vec<Work> {
    let Object::Graph(work) = driver.get(graph) else { panic!("not a graph") };
    work.clone()
}

export! {
    fn cuStreamBeginCapture_v2(stream: usize, mode: u32) {
        assert_eq!(mode, THREAD_LOCAL, "the global mode would fail other threads' calls");
        driver().idle(stream).captures.insert(stream, Vec::new());
    }
    fn cuStreamEndCapture(stream: usize, graph: &mut usize) {
        let mut driver = driver();
        let captured = driver.captures.remove(&stream).expect("the stream is not being captured");
        if std::env::var_os("DOUBLE_SPOILS_CAPTURES").is_some() { return 901 }
        *graph = driver.create(Object::Graph(captured))
    }
    fn cuGraphDestroy(graph: usize) { driver().destroy(graph) }
    fn cuGraphInstantiateWithFlags(executable: &mut usize, graph: usize, _: u64) {
        let mut driver = driver();
        let work = work(&mut driver, graph);
        *executable = driver.create(Object::Graph(work))
    }
    fn cuGraphExecUpdate_v2(executable: usize, graph: usize, _: &mut [usize; 3]) {
        let mut driver = driver();
        let new = work(&mut driver, graph);
        if work(&mut driver, executable).len() != new.len() { return UPDATE_FAILURE }
        *driver.get(executable) = Object::Graph(new)
    }
    fn cuGraphLaunch(executable: usize, stream: usize) {
        if let Some(status) = fault() { return status }
        let mut driver = driver();
        work(driver.idle(stream), executable).iter().for_each(|work| work(&mut driver))
    }
    fn cuGraphExecDestroy(executable: usize) { driver().destroy(executable) }
}
