%% This module tells the sidecar what a delivery does not show, in two notes. Each is a header that holds an
%% encoded field table, and src/shim/notes.rs reads both.
%%
%%   x-delayed-published   A channel writes it on a message that goes to the vhost's queue and nowhere else.
%%   x-delayed-routed      From RabbitMQ 4.2, it is written on the delivery to the sidecar, whatever the message's
%%                         protocol and way in. Before, it is written only on a message that the shim sends
%%                         itself: one that is dead-lettered at most once, or whose routing keys need it.
-module(xdelay_shim_notes).
-export([start_clock/0, clock/0, on_publish/3, on_route/3, on_dead_letter/1, intercept/4]).

-record(content, {class_id, properties, properties_bin, protocol, payload_fragments_rev}).
-record('P_basic', {content_type, content_encoding, headers, delivery_mode, priority, correlation_id, reply_to,
                    expiration, message_id, timestamp, type, user_id, app_id, cluster_id}).

-spec start_clock() -> ok.
start_clock() ->
    persistent_term:put(xdelay_shim_notes, rand:uniform(1 bsl 62)).

%% Returns this node's time. The monotonic time ignores steps of the wall clock, but counts only within one boot.
-spec clock() -> rabbit_framing:amqp_table().
clock() ->
    [{<<"node">>, long, erlang:phash2(node(), 1 bsl 32)}, {<<"boot">>, long, persistent_term:get(xdelay_shim_notes)},
     {<<"mono">>, long, erlang:monotonic_time(microsecond)}, {<<"wall">>, long, os:system_time(microsecond)}].

-spec on_publish(#content{}, rabbit_exchange:name(), {binary(), rabbit_types:user()}) -> #content{}.
on_publish(Encoded, Exchange, Login) ->
    #content{properties = #'P_basic'{headers = Headers} = Properties} = Content =
        rabbit_binary_parser:ensure_content_decoded(Encoded),
    IsRequest = fun({Key, _, Value}) -> xdelay_shim_exchange:is_request(Key, Value) end,
    %% Routing sees only the last header of each name, and the note must not go on a message that it lets pass.
    case is_list(Headers) andalso lists:any(IsRequest, Headers) andalso xdelay_shim_exchange:is_delayed(Exchange)
         andalso xdelay_shim:has_type() andalso lists:any(IsRequest, lists:ukeysort(1, lists:reverse(Headers))) of
        true -> Content#content{properties = add_note(Properties, Login), properties_bin = none};
        false -> Content
    end.

%% The priority and the expiration move into the note, so that the shim's queue keeps its messages in order. An
%% invalid expiration stays for the broker to refuse.
add_note(#'P_basic'{headers = Headers, priority = Priority, expiration = Expiration} = Properties, {VHost, User}) ->
    IsValid = element(1, rabbit_basic:parse_expiration(Properties)) =:= ok,
    WantsReply = Properties#'P_basic'.reply_to =/= undefined andalso
        lists:any(fun({Key, _, _}) -> byte_size(Key) =:= byte_size(<<"x-delay-cancel">>) end, Headers),
    Note = clock()
        ++ [Blind || {<<"BCC">>, _, _} = Blind <- Headers]
        ++ [{<<"priority">>, long, Priority} || Priority =/= undefined]
        ++ [{<<"expiration">>, longstr, Expiration} || Expiration =/= undefined]
        ++ [{<<"bunny">>, long, 1} || xdelay_shim_channel:is_bunny()]
        ++ [{<<"may-reply">>, long, 1}
            || WantsReply, xdelay_shim_channel:may(User, write, {resource, VHost, exchange, <<"amq.default">>})],
    Name = <<"x-delayed-published">>,
    Properties#'P_basic'{headers = [{Name, longstr, encode(Note)} | [H || {Key, _, _} = H <- Headers, Key =/= Name]],
                         priority = undefined,
                         expiration = if IsValid -> undefined; true -> Expiration end}.

%% Returns the destination of a message that has no channel's note. Routing cannot change a message, but the broker
%% stores the binding key of a destination with it. So the time of routing goes in place of that key.
-spec on_route(Queue, mc:state(), map()) -> Queue | {Queue, binary()} when Queue :: rabbit_amqqueue:name().
on_route(Queue, Message, Headers) ->
    case xdelay_shim:has_message_interceptors() of
        true -> {Queue, <<"xdelay:", (encode(clock()))/binary>>};
        false when is_map_key(<<"x-delayed-routed">>, Headers) -> enqueue_copy(Queue, Message);
        false -> case catch hides_keys(Message) of true -> enqueue_copy(Queue, Message); _ -> Queue end
    end.

%% Returns a message that the shim itself sends to its queue, with the time of this call.
-spec on_dead_letter(mc:state()) -> mc:state().
on_dead_letter(Message) ->
    case xdelay_shim:has_message_interceptors() of
        true -> mc:set_annotation(binding_keys, [<<"xdelay:", (encode(clock()))/binary>>], Message);
        false -> add_routed(encode(clock()), Message)
    end.

%% A delivery does not show the keys of BCC, and shows CC even if a dead-letter routing key has replaced its keys.
hides_keys(Message) ->
    #content{properties = #'P_basic'{headers = Headers}} = mc:protocol_state(mc:convert(mc_amqpl, Message)),
    tl(mc:routing_keys(Message)) =/= rabbit_basic:header_routes(Headers).

%% Commits a copy with the note to the queue. The message itself then goes to a queue that drops it, because the
%% broker would return a message with no destination, or dead-letter it again.
enqueue_copy({resource, VHost, _, _} = Queue, Message) ->
    Copy = mc:prepare(store, add_routed(encode(clock()), Message)),
    try
        {Discard, true} = xdelay_shim_queues:ensure(VHost, none),
        {ok, Record} = rabbit_amqqueue:lookup(Queue),
        {ok, _, _} = ra:process_command(amqqueue:get_pid(Record), rabbit_fifo:make_enqueue(undefined, undefined, Copy)),
        Discard
    catch _:_ ->
        Queue
    end.

%% The broker calls this for every message on its way in or out. At-least-once dead-lettering stores no binding
%% key, but the broker has the time of that death.
-spec intercept(mc:state(), map(), incoming | outgoing, map()) -> mc:state().
intercept(Message, _, Stage, _) ->
    case Stage =:= outgoing andalso xdelay_shim_channel:is_reader()
         andalso {mc:get_annotation(binding_keys, Message), mc:get_annotation(deaths, Message)} of
        {[<<"xdelay:", Clock/binary>>], _} ->
            add_routed(Clock, Message);
        {_, [{_, {death, _, _, _, #{last_time := Ms}}} | _]} ->
            add_routed(encode([{<<"wall">>, long, (Ms + 1) * 1000}]), Message);
        {_, _} ->
            mc:set_annotation(<<"x-delayed-routed">>, <<>>, Message);
        false ->
            Message
    end.

add_routed(Clock, Message) ->
    Keys = encode([{<<"keys">>, array, [{longstr, Key} || Key <- mc:routing_keys(Message)]}]),
    mc:set_annotation(<<"x-delayed-routed">>, <<Clock/binary, Keys/binary>>, Message).

encode(Table) ->
    rabbit_binary_generator:generate_table(Table).
