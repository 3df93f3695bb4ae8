%% This module takes dead-lettered messages to the shim's queues.
%%
%% By default a queue sends a dead-lettered message once, and a quorum queue with no leader drops it. That happens
%% at each start of a node and each election. So this server sends those messages as a publisher with confirms
%% would, and holds each in memory until its confirm. Each queue of the shim has one batch on its way at a time.
-module(xdelay_shim_dead_letters).
-behaviour(gen_server).
-export([is_unconfirmed/1, send/3]).
-export([start_link/0, init/1, handle_call/3, handle_cast/2, handle_info/2, terminate/2]).

-type address() :: {VHost :: binary(), xdelay_shim_queues:target()}.
%% The state has an entry for each batch on its way, with the later messages in reverse.
-type later() :: #{address() => [mc:state()]}.

%% Returns true if the calling process is a queue that dead-letters the message with no confirm. A quorum queue
%% that dead-letters at least once has a process of its own for that.
-spec is_unconfirmed(mc:state()) -> boolean().
is_unconfirmed(Message) ->
    mc:death_queue_names(Message) =/= [] andalso
        lists:member(element(1, proc_lib:translate_initial_call(self())),
                     [rabbit_amqqueue_process, rabbit_prequeue, ra_server_proc]).

-spec send(binary(), xdelay_shim_queues:target(), mc:state()) -> ok.
send(VHost, Target, Message) ->
    gen_server:cast(xdelay_shim_dead_letters, {{VHost, Target}, Message}).

-spec start_link() -> gen_server:start_ret().
start_link() ->
    gen_server:start_link({local, xdelay_shim_dead_letters}, xdelay_shim_dead_letters, [], []).

-spec init([]) -> {ok, later()}.
init([]) ->
    process_flag(trap_exit, true),
    {ok, #{}}.

-spec handle_call(term(), gen_server:from(), later()) -> {reply, ok, later()}.
handle_call(_, _, Later) ->
    {reply, ok, Later}.

-spec handle_cast({address(), mc:state()}, later()) -> {noreply, later()}.
handle_cast({Address, Message}, Later) ->
    case Later of
        #{Address := Messages} -> {noreply, Later#{Address := [Message | Messages]}};
        _ -> {noreply, start_batch(Address, [Message], Later)}
    end.

-spec handle_info(term(), later()) -> {noreply, later()}.
handle_info({sent, Address}, Later) ->
    {noreply, start_batch(Address, lists:reverse(maps:get(Address, Later)), Later)};
handle_info(_, Later) ->
    {noreply, Later}.

%% When a node stops, its quorum queues outlast this server.
-spec terminate(term(), later()) -> ok.
terminate(Reason, Later) when map_size(Later) > 0 ->
    receive
        {sent, _} = Sent -> terminate(Reason, element(2, handle_info(Sent, Later)))
    after 10000 ->
        logger:error("xdelay_shim drops the dead-lettered messages that its queues have not confirmed")
    end;
terminate(_, _) ->
    ok.

start_batch(Address, [], Later) ->
    maps:remove(Address, Later);
start_batch(Address, Messages, Later) ->
    Server = self(),
    spawn_link(fun() -> send_until_confirmed(Address, Messages), Server ! {sent, Address} end),
    Later#{Address => []}.

%% A queue numbers the messages of each process, and drops a number that it has seen. So each attempt is a process.
send_until_confirmed({VHost, _} = Address, Messages) ->
    {_, Attempt} = spawn_monitor(fun() -> exit(catch publish(Address, Messages)) end),
    receive
        {'DOWN', Attempt, _, _, confirmed} ->
            ok;
        {'DOWN', Attempt, _, _, _} ->
            timer:sleep(200),
            (catch rabbit_vhost:exists(VHost)) =:= false orelse send_until_confirmed(Address, Messages)
    end.

publish({VHost, Target}, Messages) ->
    {Queue, true} = xdelay_shim_queues:ensure(VHost, Target),
    {ok, Record} = rabbit_amqqueue:lookup(Queue),
    Deliver = fun(Message, State) ->
        {ok, Next, Actions} = rabbit_queue_type:deliver([Record], Message, #{correlation => 1}, State),
        false = lists:keymember(rejected, 1, Actions),
        Next
    end,
    await_confirms(length(Messages), lists:foldl(Deliver, rabbit_queue_type:init(), Messages)).

%% The broker's client sends again after an election, and repeats nothing by that.
await_confirms(0, _) ->
    confirmed;
await_confirms(Left, State) ->
    receive
        {'$gen_cast', {queue_event, Queue, Event}} ->
            {ok, Next, Actions} = rabbit_queue_type:handle_event(Queue, Event, State),
            await_confirms(Left - lists:sum([length(Settled) || {settled, _, Settled} <- Actions]), Next)
    after 30000 ->
        timeout
    end.
