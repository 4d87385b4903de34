//! The bounded queue of texts between the HTTP handlers and the workers.

use std::sync::{Arc, Mutex, PoisonError, mpsc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub struct Embedding {
    pub values: Vec<f32>,
    pub tokens: usize,
}

pub type Answer = Result<Embedding, String>;

pub struct Job {
    pub text: String,
    answer: oneshot::Sender<Answer>,
    /// A text keeps its place until it is answered.
    place: OwnedSemaphorePermit,
}

impl Job {
    pub fn finish(self, answer: Answer) {
        // The place is free first, so that a client which asks again at once finds it.
        drop(self.place);
        let _ = self.answer.send(answer);
    }
}

/// The handlers' end. The workers stop once this is dropped and they have taken everything.
pub struct Queue {
    jobs: mpsc::Sender<Job>,
    places: Arc<Semaphore>,
    pub capacity: u32,
}

/// The workers' end.
#[derive(Clone)]
pub struct Jobs(Arc<Mutex<mpsc::Receiver<Job>>>);

pub fn new(capacity: u32) -> (Queue, Jobs) {
    let (jobs, receiver) = mpsc::channel();
    let places = Arc::new(Semaphore::new(capacity as usize));
    (Queue { jobs, places, capacity }, Jobs(Arc::new(Mutex::new(receiver))))
}

impl Queue {
    /// Takes all of the texts, or none if there is no room for them.
    pub fn offer(&self, texts: Vec<String>) -> Option<Vec<oneshot::Receiver<Answer>>> {
        let count = texts.len().try_into().ok()?;
        let mut places = self.places.clone().try_acquire_many_owned(count).ok()?;
        let send = |text| {
            let (answer, receiver) = oneshot::channel();
            self.jobs.send(Job { text, answer, place: places.split(1)? }).ok().map(|()| receiver)
        };
        texts.into_iter().map(send).collect()
    }

    pub fn len(&self) -> usize {
        self.capacity as usize - self.places.available_permits()
    }

    /// Waits until all texts are answered. No new one is taken from now on.
    pub async fn drain(&self) {
        let _all = self.places.acquire_many(self.capacity).await;
        self.places.close();
    }
}

impl Jobs {
    /// Sleeps until there is a job, then hands over those that wait while `add` asks for more.
    /// Returns false once the queue is gone.
    pub fn gather(&self, mut add: impl FnMut(Job) -> bool) -> bool {
        let receiver = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Ok(first) = receiver.recv() else { return false };
        // A client that has hung up costs no work.
        let wanted = |job: &Job| !job.answer.is_closed();
        for job in [first].into_iter().chain(receiver.try_iter()).filter(wanted) {
            if !add(job) {
                break;
            }
        }
        true
    }
}
