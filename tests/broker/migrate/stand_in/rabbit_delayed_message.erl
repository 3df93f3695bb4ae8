%% This module is the stand-in's process and its two tables, which are in memory. It leaves x-delay positive on what
%% it releases, and adds the header x-stand-in.
-module(rabbit_delayed_message).
-behaviour(gen_server).
-export([start/0, stop/0, count/0, start_link/0, init/1, handle_call/3, handle_cast/2, handle_info/2]).

-rabbit_boot_step({stand_in, [{mfa, {?MODULE, start, []}}, {cleanup, {?MODULE, stop, []}},
                              {requires, core_initialized}, {enables, rabbit_exchange_type_delayed_message}]}).

-spec start() -> ok.
start() ->
    ok = mnesia:start(),
    _ = mnesia:create_table(entries(), [{type, bag}, {record_name, delay_entry}, {attributes, [a, b, c]}]),
    _ = mnesia:create_table(index(), [{type, ordered_set}, {record_name, delay_index}]),
    rabbit_sup:start_child(?MODULE).

-spec stop() -> ok.
stop() ->
    [{atomic, ok} = mnesia:delete_table(Table) || ok <- [rabbit_sup:stop_child(?MODULE)], Table <- [entries(), index()]],
    ok.

%% This function fails once the tables are gone, as the old plugin's does.
-spec count() -> non_neg_integer().
count() ->
    length(mnesia:dirty_all_keys(index())).

-spec start_link() -> gen_server:start_ret().
start_link() ->
    gen_server:start_link({local, ?MODULE}, ?MODULE, [], []).

-spec init([]) -> {ok, none}.
init([]) ->
    {ok, _} = timer:send_interval(20, tick),
    {ok, none}.

-spec handle_call({delay_message, tuple(), term(), integer()}, gen_server:from(), none) -> {reply, ok, none}.
handle_call({delay_message, Exchange, Message, Ms}, _, none) ->
    Key = {delay_key, erlang:system_time(millisecond) + Ms, Exchange},
    ok = mnesia:dirty_write(index(), {delay_index, Key, true}),
    {reply, mnesia:dirty_write(entries(), {delay_entry, Key, Message, make_ref()}), none}.

-spec handle_cast(term(), none) -> {noreply, none}.
handle_cast(_, none) ->
    {noreply, none}.

-spec handle_info(term(), none) -> {noreply, none}.
handle_info(_, none) ->
    {noreply, release(mnesia:dirty_first(index()), erlang:system_time(millisecond))}.

release({delay_key, DueMs, Exchange} = Key, Now) when DueMs < Now ->
    [begin
         Targets = rabbit_exchange:route(Exchange, Message),
         Queues = [Queue || Target <- Targets, {ok, Queue} <- [rabbit_amqqueue:lookup(Target)]],
         rabbit_queue_type:deliver(Queues, mc:set_annotation(<<"x-stand-in">>, true, Message), #{}, stateless)
     end || {_, _, Message, _} <- mnesia:dirty_read(entries(), Key)],
    [ok = mnesia:dirty_delete(Table, Key) || Table <- [entries(), index()]],
    release(mnesia:dirty_first(index()), Now);
release(_, _) ->
    none.

entries() -> list_to_atom(lists:concat([?MODULE, node()])).
index() -> list_to_atom(lists:concat([entries(), "_index"])).
