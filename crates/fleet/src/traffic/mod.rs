//! Traffic, and the arrivals that it gives. `plan` simulates them and `bench` sends them.

mod arrivals;
mod lengths;
mod log;
mod prefix;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use std::collections::HashMap;
use std::ops::Range;

pub use arrivals::{Arrival, Arrivals, DECODE, PREFILL, Timing};
pub use lengths::Lengths;
pub use log::{Log, LogError, LogOptions, TimeUnit};
pub use prefix::Servers;

/// Of a longer log, only the busiest so many requests in a row are replayed, unless more are asked for.
const MOST_REPLAYED: usize = 100_000;

/// Where the prompts come from.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Prompts {
    Mix(Lengths),
    Log(Box<Log>),
}

/// Requests, and the servers that they go to.
#[derive(Debug)]
pub struct Traffic {
    /// Their prompts, and for most logs their times.
    pub prompts: Prompts,
    /// Requests a second, above 0. By default the log's own, or else one.
    pub rate: Option<f64>,
    /// How many arrive, at least one. By default those of a log with times.
    pub requests: Option<usize>,
    /// Chooses their workers, and any times and order that no log gives.
    pub seed: u64,
    /// The share of each prompt that both sides hold, below 1. It overrides what a log says.
    pub prefix_hits: Option<f64>,
    /// The workers and their prefix caches.
    pub servers: Servers,
}

impl Traffic {
    /// `usual` is the number of requests where neither `requests` nor a log's times give it.
    pub fn arrivals(&self, usual: usize) -> Arrivals {
        let mut rng = SmallRng::seed_from_u64(self.seed);
        let count = self.requests.unwrap_or(usual);
        let mut arrivals = match &self.prompts {
            Prompts::Mix(lengths) => {
                let prompt = |tokens| self.with_given_hits(Arrival::of(tokens));
                let mix = lengths.shares().iter().map(|&(tokens, share)| (prompt(tokens), share));
                let drawn = lengths.evenly(count).into_iter().map(prompt).collect();
                Arrivals { mix: mix.collect(), ..self.at_random(drawn, &mut rng) }
            }
            Prompts::Log(log) if log.has_times() => self.replayed(log, &mut rng),
            Prompts::Log(log) => {
                let picks = log.evenly(count);
                let mut picked = HashMap::<_, _>::from_iter(picks.iter().map(|&it| (it, None)));
                for (index, arrival) in self.served(log).enumerate() {
                    picked.entry(index).and_modify(|it| *it = Some(arrival));
                }
                self.at_random(picks.iter().filter_map(|it| picked[it]).collect(), &mut rng)
            }
        };
        arrivals.mean_tokens = match &self.prompts {
            Prompts::Mix(_) => arrivals.mean(|it| it.tokens as f64),
            Prompts::Log(log) => log.mean_tokens(),
        };
        if let (Prompts::Log(log), None) = (&self.prompts, self.prefix_hits) {
            arrivals.servers = log.tells_of_prefixes().then_some(self.servers);
        }
        arrivals
    }

    fn with_given_hits(&self, arrival: Arrival) -> Arrival {
        let given = self.prefix_hits.map(|share| [(arrival.tokens as f64 * share) as u64; 2]);
        Arrival { cached: given.unwrap_or(arrival.cached), ..arrival }
    }

    /// The log's requests in order, each with its workers and what they hold.
    fn served(&self, log: &Log) -> impl Iterator<Item = Arrival> {
        let mut caches = prefix::Caches::new(self.servers, log.block_tokens(), self.seed);
        log.requests().map(move |request| self.with_given_hits(caches.serve(&request)))
    }

    /// A Poisson process. The rate and the mix are met exactly, and not only on average, because
    /// near a full link a percent more load moves the tail by a tenth.
    fn at_random(&self, mut requests: Vec<Arrival>, rng: &mut SmallRng) -> Arrivals {
        let rate = self.rate.unwrap_or(1.0);
        let span_s = requests.len() as f64 / rate;
        requests.shuffle(rng);
        for it in &mut requests {
            it.at_s = span_s * rng.random::<f64>();
            it.workers = self.servers.draw(rng);
        }
        requests.sort_by(|a, b| a.at_s.total_cmp(&b.at_s));
        let timing = if self.rate.is_some() { Timing::Random } else { Timing::AssumedRate };
        Arrivals::new(requests, rate, self.seed, timing)
    }

    /// The log's first requests at its own times, and the log again if they are too few.
    fn replayed(&self, log: &Log, rng: &mut SmallRng) -> Arrivals {
        let rows = 0..self.requests.map_or(log.len(), |count| count.min(log.len()));
        let pace = self.rate.map_or(1.0, |rate| rate * log.period_s(&rows) / rows.len() as f64);
        let rows: Range<usize> = match self.requests {
            None if log.len() > MOST_REPLAYED => log.busiest(MOST_REPLAYED),
            _ => rows,
        };
        let (start_s, period_s) = (log.time_s(rows.start), log.period_s(&rows) / pace);
        let paced = |it: Arrival| Arrival { at_s: (it.at_s - start_s) / pace, ..it };
        // The requests before these have filled the caches.
        let once = Vec::from_iter(self.served(log).take(rows.end).skip(rows.start).map(paced));
        let count = self.requests.unwrap_or(once.len());
        let mut requests = once.clone();
        for round in 1..count.div_ceil(once.len()) {
            // Otherwise a short log would keep to a few workers.
            let shift = self.servers.draw(rng);
            requests.extend(once.iter().take(count - requests.len()).map(|it| {
                Arrival {
                    at_s: it.at_s + round as f64 * period_s,
                    workers: [PREFILL, DECODE]
                        .map(|side| (it.workers[side] + shift[side]) % self.servers.workers[side]),
                    ..*it
                }
            }));
        }
        let own_rate = once.len() as f64 / period_s;
        let is_cut = self.requests.is_none() && once.len() < log.len();
        let rate = self.rate.filter(|_| !is_cut).unwrap_or(own_rate);
        let timing = Timing::Logged { pace, cut_from: is_cut.then_some(log.len()) };
        Arrivals::new(requests, rate, self.seed, timing)
    }

    /// Independent requests to one worker on each side.
    pub fn of_mix(lengths: Lengths, rate: f64) -> Self {
        let (prompts, servers) = (Prompts::Mix(lengths), Servers::default());
        Self { prompts, rate: Some(rate), requests: None, seed: 0, prefix_hits: None, servers }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(text: &str) -> Traffic {
        let log = Log::parse(text.as_bytes(), LogOptions::default()).unwrap();
        let prompts = Prompts::Log(log.into());
        Traffic { prompts, rate: None, ..Traffic::of_mix("1".parse().unwrap(), 1.0) }
    }

    fn times(traffic: &Traffic) -> Vec<f64> {
        traffic.arrivals(1000).requests.iter().map(|it| it.at_s).collect()
    }

    #[test]
    fn arrivals_keep_the_mix_and_the_rate_with_exponential_gaps() {
        let traffic = Traffic::of_mix("512:0.7,4096:0.3".parse().unwrap(), 50.0);
        let traffic = Traffic { seed: 1, prefix_hits: Some(0.25), ..traffic };
        let arrivals = traffic.arrivals(10_000).requests;
        assert_eq!(arrivals, traffic.arrivals(10_000).requests);
        assert_ne!(arrivals, Traffic { seed: 2, ..traffic }.arrivals(10_000).requests);
        let short = arrivals.iter().filter(|it| (it.tokens, it.cached) == (512, [128; 2]));
        assert_eq!(short.count(), 7000);
        assert!((199.0..200.0).contains(&arrivals[9999].at_s));
        // A gap is above its mean once in e times.
        let long = arrivals.windows(2).filter(|pair| pair[1].at_s - pair[0].at_s > 0.02).count();
        assert!((3550..3800).contains(&long), "{long}");
    }

    #[test]
    fn a_rate_scales_a_logs_times_and_a_count_cuts_or_repeats_it() {
        let log = || logged("time_s,input_len\n106,8\n100,8\n101,8\n100,8");
        assert_eq!((times(&log()), log().arrivals(1).rate), (vec![0.0, 0.0, 1.0, 6.0], 0.5));
        assert_eq!(times(&Traffic { rate: Some(2.0), ..log() }), [0.0, 0.0, 0.25, 1.5]);
        assert_eq!(times(&Traffic { requests: Some(3), ..log() }), [0.0, 0.0, 1.0]);
        assert_eq!(times(&Traffic { requests: Some(7), ..log() })[3..], [6.0, 8.0, 8.0, 9.0]);
        assert_eq!(times(&logged("time_s,input_len\n5,8\n5,8")), [0.0, 0.0]);
    }

    #[test]
    fn a_log_without_times_arrives_as_its_mix_would() {
        let arrivals = logged("input_len\n50\n20\n20\n20").arrivals(1000);
        let mix = Traffic::of_mix("20:3,50:1".parse().unwrap(), 1.0).arrivals(1000);
        assert_eq!((arrivals.requests, arrivals.timing), (mix.requests, Timing::AssumedRate));
    }

    #[test]
    fn of_a_long_log_the_busiest_part_is_replayed() {
        let time = |row: usize| row.min(150_000) as f64 + row.saturating_sub(150_000) as f64 / 8.0;
        let rows = String::from_iter((0..250_000).map(|row| format!("{},8\n", time(row))));
        let arrivals = logged(&format!("time_s,input_len\n{rows}")).arrivals(1);
        assert_eq!(arrivals.timing, Timing::Logged { pace: 1.0, cut_from: Some(250_000) });
        assert_eq!((arrivals.requests.len(), arrivals.rate.round()), (MOST_REPLAYED, 8.0));
    }

    fn hits(text: &str, servers: Servers) -> Vec<[u64; 2]> {
        let arrivals = Traffic { servers, ..logged(text) }.arrivals(1);
        arrivals.requests.iter().map(|it| it.cached).collect()
    }

    #[test]
    fn blocks_hit_after_equal_prefixes_until_they_are_evicted() {
        let row = |(at, ids): (u32, &str)| {
            format!("{{\"timestamp\": {at}, \"input_length\": 1500, \"hash_ids\": [{ids}]}}\n")
        };
        let log = String::from_iter((0..).zip(["1,2,3", "1,2,4", "5,2,3", "1,2,3"]).map(row));
        let servers = Servers { cache_tokens: [4 * 512, 7 * 512], ..Servers::default() };
        assert_eq!(hits(&log, servers), [[0; 2], [1024; 2], [0; 2], [512, 1499]]);
    }

    #[test]
    fn decode_holds_a_conversations_answers_too() {
        let log = "time_s,session,input_len,output_len\n\
                   0,a,100,10\n1,b,300,0\n2,a,150,10\n3,a,40,0\n4,,50,0\n5,,50,0";
        let held = |cache_tokens| hits(log, Servers { cache_tokens, ..Servers::default() });
        assert_eq!(held([999; 2]), [[0; 2], [0; 2], [100, 110], [0; 2], [0; 2], [0; 2]]);
        assert_eq!(held([399, 410])[2], [0, 110]);
    }

    #[test]
    fn a_conversation_that_moves_between_workers_finds_less() {
        let turn = |at: usize, fields: &dyn Fn(usize, usize) -> String| {
            let (chat, turn) = (at % 500, at / 500);
            let tokens = 512 * (2 + turn);
            format!("{{\"time_s\": {at}, \"prompt_tokens\": {tokens}, {}}}\n", fields(chat, turn))
        };
        let forms: [&dyn Fn(usize, usize) -> String; 3] = [
            &|chat, _| format!("\"conversation_id\": {chat}"),
            &|_, turn| format!("\"cached_tokens\": {}", 1024 * turn),
            &|chat, turn| format!("\"hash_ids\": {:?}", vec![chat; 2 + turn]),
        ];
        for fields in forms {
            let log = String::from_iter((0..1000).map(|at| turn(at, fields)));
            let found = |sticky| {
                let all = hits(&log, Servers { workers: [4, 2], sticky, ..Servers::default() });
                [PREFILL, DECODE].map(|side| all.iter().filter(|it| it[side] == 1024).count())
            };
            assert_eq!(found(true), [500; 2]);
            let [prefill, decode] = found(false);
            assert!((95..155).contains(&prefill) && (215..285).contains(&decode), "{log:.80}");
        }
    }

    #[test]
    fn a_common_system_prompt_does_not_draw_all_requests_to_one_worker() {
        let row = |at| {
            format!("{{\"timestamp\": {at}, \"input_length\": 2048, \"hash_ids\": [0,1,2,{at}]}}\n")
        };
        let servers = Servers { workers: [4, 1], ..Servers::default() };
        let traffic = Traffic { servers, ..logged(&String::from_iter((0..400).map(row))) };
        let arrivals = traffic.arrivals(1).requests;
        assert!((70..130).contains(&arrivals.iter().filter(|it| it.workers[PREFILL] == 0).count()));
    }
}
