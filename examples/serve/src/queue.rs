//! The bounded queue of texts and chats between the HTTP handlers and the workers.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
};

use blobmath_models::{Event, Refusal, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

/// A new request has priority over older requests until this many bytes of its texts have been taken.
const HEAD_START_BYTES: usize = 1024;

pub struct Embedding {
    pub values: Vec<f32>,
    pub tokens: usize,
}

pub type Answer = Result<Embedding, String>;

pub struct Text {
    pub text: String,
    answer: oneshot::Sender<Answer>,
    /// A text holds its place in the queue until it is answered.
    place: OwnedSemaphorePermit,
}

impl Text {
    pub fn finish(self, answer: Answer) {
        // Free the place first, so that a client that immediately sends another request finds room.
        drop(self.place);
        let _ = self.answer.send(answer);
    }
}

pub struct Chat {
    pub request: Request,
    pub client: Arc<Client>,
    /// Tells the handler whether a worker has accepted the request, before any HTTP header is sent.
    pub verdict: oneshot::Sender<Result<(), Refusal>>,
}

pub struct Client {
    pub _place: OwnedSemaphorePermit,
    pub events: mpsc::UnboundedSender<Event>,
}

#[derive(Default)]
struct Waiting {
    /// The remaining texts of each new request, with the number of its bytes that have been taken.
    new: VecDeque<(VecDeque<Text>, usize)>,
    /// The remaining texts of each older request. The requests are served round-robin.
    old: VecDeque<VecDeque<Text>>,
    chats: VecDeque<Chat>,
    is_closed: bool,
}

/// The workers' end of the queue.
#[derive(Clone, Default)]
pub struct Jobs(Arc<(Mutex<Waiting>, Condvar)>);

/// The handlers' end of the queue. The workers stop once it is dropped and they have taken every job.
pub struct Queue {
    jobs: Jobs,
    places: Arc<Semaphore>,
    pub capacity: u32,
}

pub fn new(capacity: u32) -> (Queue, Jobs) {
    let (jobs, places) = (Jobs::default(), Arc::new(Semaphore::new(capacity as usize)));
    (Queue { jobs: jobs.clone(), places, capacity }, jobs)
}

impl Queue {
    /// Takes `count` places in the queue, or none if too few are free.
    pub fn places(&self, count: usize) -> Option<OwnedSemaphorePermit> {
        self.places.clone().try_acquire_many_owned(count.try_into().ok()?).ok()
    }

    /// Queues all of the texts, or none if there is not room for all.
    pub fn offer_texts(&self, texts: Vec<String>) -> Option<Vec<oneshot::Receiver<Answer>>> {
        let mut places = self.places(texts.len())?;
        let job = |text| {
            let (answer, receiver) = oneshot::channel();
            Some((Text { text, answer, place: places.split(1)? }, receiver))
        };
        let (texts, receivers) = texts.into_iter().map(job).collect::<Option<_>>()?;
        self.change(|waiting| waiting.new.push_back((texts, 0)));
        Some(receivers)
    }

    pub fn offer_chat(&self, chat: Chat) {
        self.change(|waiting| waiting.chats.push_back(chat));
    }

    pub fn len(&self) -> usize {
        self.capacity as usize - self.places.available_permits()
    }

    /// Waits until all texts and chats are answered, and accepts no new ones.
    pub async fn drain(&self) {
        let _all = self.places.acquire_many(self.capacity).await;
        self.places.close();
    }

    fn change(&self, change: impl FnOnce(&mut Waiting)) {
        change(&mut self.jobs.lock());
        self.jobs.0.1.notify_all();
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.change(|waiting| waiting.is_closed = true);
    }
}

impl Jobs {
    /// Sleeps until there is a job. Returns false once the queue is gone and empty.
    pub fn wait(&self) -> bool {
        let is_empty = |it: &Waiting| it.new.is_empty() && it.old.is_empty() && it.chats.is_empty();
        let waiting = self.0.1.wait_while(self.lock(), |it| is_empty(it) && !it.is_closed);
        !is_empty(&waiting.unwrap_or_else(PoisonError::into_inner))
    }

    /// Passes texts to `add` for as long as it returns true. New requests go first, so a short request waits only for
    /// the running batch. Each batch also takes one text from an older request, so that older requests do not starve.
    pub fn gather(&self, mut add: impl FnMut(Text) -> bool) {
        // Skip the texts of clients that have disconnected.
        let mut add = |text: Text| text.answer.is_closed() || add(text);
        let mut has_room = true;
        while has_room && let Some(text) = self.next_of_new() {
            has_room = add(text);
        }
        while self.next_of_old().is_some_and(&mut add) && has_room {}
    }

    fn next_of_new(&self) -> Option<Text> {
        let mut waiting = self.lock();
        let (mut texts, taken) = waiting.new.pop_front()?;
        let text = texts.pop_front()?;
        match taken + text.text.len() {
            _ if texts.is_empty() => {}
            taken @ ..HEAD_START_BYTES => waiting.new.push_back((texts, taken)),
            _ => waiting.old.push_back(texts),
        }
        Some(text)
    }

    fn next_of_old(&self) -> Option<Text> {
        let mut waiting = self.lock();
        let mut texts = waiting.old.pop_front()?;
        let text = texts.pop_front();
        waiting.old.extend((!texts.is_empty()).then_some(texts));
        text
    }

    /// Takes one worker's share of the waiting chats, but at most `room`.
    pub fn chats(&self, workers: usize, room: usize) -> Vec<Chat> {
        let chats = &mut self.lock().chats;
        chats.retain(|chat| !chat.verdict.is_closed());
        chats.drain(..chats.len().div_ceil(workers).min(room)).collect()
    }

    fn lock(&self) -> MutexGuard<'_, Waiting> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[test]
fn a_short_request_is_in_the_next_batch_and_long_ones_go_on() {
    let (queue, jobs) = new(1000);
    let batch = || {
        let mut firsts = String::new();
        jobs.gather(|job| {
            firsts += &job.text[..1];
            firsts.len() < 2
        });
        firsts
    };
    let _long = ["a", "b", "c"].map(|it| queue.offer_texts(vec![it.repeat(2000); 200]));
    assert_eq!([batch(), batch()], ["aba", "cb"]);
    let _short = queue.offer_texts(vec!["x".into(), "y".into()]);
    assert_eq!([batch(), batch()], ["xya", "cb"]);
}
